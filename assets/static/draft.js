// Keeps the New run form's contents in the browser. Each tab has its own, and any tab can take the last one edited.
(() => {
  let key; // Of the workspace, since consoles of several may take turns on one port.
  let form = null; // The console's answer to `draft`: the controls' names, their blank values, and those to show.
  let last = null;
  let offered = null;
  let isTouched = false; // Since it opened. Until then, a change is only Gradio filling the form in.
  for (const kind of ["input", "click", "keydown", "drop"]) addEventListener(kind, () => (isTouched = true), true);

  const read = (storage) => JSON.parse(storage.getItem(key));
  const same = (one, other) => JSON.stringify(one ?? "") === JSON.stringify(other ?? "");

  function draft(workspace) {
    key = `trainwright form ${workspace}`;
    // A link that fills the form wins once. Coming back to its address finds what was typed since.
    return JSON.stringify({ kept: read(sessionStorage)?.values, followLink: !history.state?.linkFollowed });
  }

  function opened(answer, ...current) {
    const isFirst = !form;
    form = JSON.parse(answer);
    history.replaceState({ linkFollowed: true }, "");
    form.withheld = form.source === "kept" && read(sessionStorage)?.withheld;
    const latest = read(localStorage);
    const differs = latest && form.names.some((name, index) => !same(latest.values[name], form.values[index]));
    offered = form.source !== "kept" && differs ? latest : null;
    // Whatever was typed while the console was answering stays.
    const values = form.values.map((value, index) => (isFirst && !same(current[index], form.blank[index]) ? current[index] : value));
    last = form.values;
    if (form.source === "link") sessionStorage.setItem(key, JSON.stringify(kept(values)));
    keep(values);
    isTouched = false;
    describe();
    trainwright.formOpened(key, form.names, form.source === "link" || !isFirst);
    return values.map((value, index) => (same(value, current[index]) ? { __type__: "update" } : value));
  }

  // The webhook is a secret, unless it is still the console's own stand-in for a cloned run's.
  function kept(values) {
    const at = form.names.indexOf(form.secret);
    const isTyped = Boolean(values[at]) && values[at] !== form.values[at];
    const named = Object.fromEntries(form.names.map((name, index) => [name, index === at && isTyped ? "" : values[index]]));
    return { values: named, withheld: isTyped || (form.withheld && !values[at]) };
  }

  // Returns whether the form has been edited.
  function keep(values) {
    if (!form || !isTouched || values.every((value, index) => same(value, last[index]))) return false;
    last = values;
    for (const storage of [sessionStorage, localStorage]) storage.setItem(key, JSON.stringify(kept(values)));
    describe();
    return true;
  }

  function describe() {
    const shown = {
      kept: form.source === "kept",
      reset: read(sessionStorage),
      restore: offered,
      withheld: form.withheld && !last[form.names.indexOf(form.secret)],
      fault: form.fault,
    };
    for (const part of document.querySelectorAll("#draft [data-when]")) part.hidden = !shown[part.dataset.when];
    document.querySelector("#draft [data-when=fault]")?.replaceChildren(form.fault ?? "");
  }

  function draftButtons(element, reopen) {
    element.addEventListener("click", ({ target }) => {
      if (target.dataset.when === "reset") sessionStorage.removeItem(key);
      else if (target.dataset.when === "restore") sessionStorage.setItem(key, JSON.stringify(offered));
      else return;
      history.replaceState(history.state, "", location.pathname);
      reopen();
    });
    if (form) describe();
  }

  Object.assign(trainwright, { draft, opened, keep, draftButtons });
})();
