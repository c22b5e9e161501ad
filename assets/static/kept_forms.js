// Keeps the values of a live page's forms through a reload and Back. `pages/keeping.py` calls it.
(() => {
  const forms = new Map(); // By name, once opened. Until then, a change is only Gradio drawing the blank form.

  function keyOf(name) {
    const query = new URLSearchParams(location.search);
    const subject = query.has("run") ? [query.get("run"), query.get("step")] : [];
    return JSON.stringify(["trainwright", name, location.pathname, ...subject]);
  }

  // Whatever has been typed since the page appeared stays.
  function keptValues(name, now, fields) {
    const kept = JSON.parse(sessionStorage.getItem(keyOf(name)));
    const isBlank = (value, index) => (value?.files ? !value.text && !value.files.length : !value?.length || JSON.stringify(value) === JSON.stringify(fields[index].blank));
    const isRestored = (value, index) => kept?.length === now.length && isBlank(value, index);
    forms.set(name, { fields, values: now.map((value, index) => (isRestored(value, index) ? kept[index] : value)) });
    return now.map((value, index) => (isRestored(value, index) ? kept[index] : { __type__: "update" }));
  }

  function keepValues(name, values) {
    if (!forms.has(name)) return;
    forms.get(name).values = values;
    try {
      sessionStorage.setItem(keyOf(name), JSON.stringify(values));
    } catch {
      sessionStorage.removeItem(keyOf(name)); // It is full, and an older state would pass for the latest.
    }
  }

  // Once Gradio has lost the console it tells of no change, and it reloads the page when the console is back.
  document.addEventListener("input", ({ target }) => {
    if (!target.matches("textarea, input:is([type=text], [type=number])")) return;
    const typed = target.type === "number" ? target.valueAsNumber : target.value;
    for (const [name, { fields, values }] of forms) {
      const index = fields.findIndex(({ id }) => target.closest(`#${id}`));
      if (index >= 0) keepValues(name, values.with(index, values[index]?.files ? { ...values[index], text: typed } : typed));
    }
  });

  // A link may name the folder for "Verify any folder". It does so once, so that a reload keeps what was typed since.
  // The other fields are emptied, since they were about another folder.
  function linkedFolder(now, ...others) {
    const folder = new URLSearchParams(location.search).get("folder");
    if (folder) trainwright.setQuery({ folder: "" });
    return folder && folder !== now ? [folder, ...others.map(() => "")] : [now, ...others].map(() => ({ __type__: "update" }));
  }

  Object.assign(trainwright, { keptValues, keepValues, linkedFolder });
})();
