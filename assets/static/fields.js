// What the New run form's fields and groups say of themselves, the way to each, and what Gradio lacks for the keyboard.
(() => {
  const byId = (id) => document.getElementById(id);
  const frame = () => new Promise(requestAnimationFrame);
  let fields = {};
  let values = null;
  let errorsSeen = new Set();

  const set = (element, name, value) => (value ? element.getAttribute(name) !== value && element.setAttribute(name, value) : element.removeAttribute(name));
  const unfold = (group) => byId(group)?.querySelector(".label-wrap:not(.open)")?.click();

  // A name that ends in a dot stands for the first field of that section.
  const named = (target) => Object.keys(fields).find((name) => (target.endsWith(".") ? name.startsWith(target) : name === target) && trainwright.draft.applies(name, values));

  function goTo(target) {
    if (target === "import") {
      unfold("group-import");
      return focusOn(() => byId("foreign")?.querySelector(".upload-container"));
    }
    // A field that does not apply is reached through the switch that hides it.
    const name = named(target) ?? (fields[target] && trainwright.draft.hiddenBy(target, values)?.[0]);
    if (!name) return;
    unfold(fields[name].group);
    focusOn(() => byId(`field-${name}`)?.querySelector("input[type=radio]:checked, input:not([type=radio]), textarea"));
  }

  async function focusOn(input) {
    for (let frames = 0; !input()?.offsetParent && frames < 600; frames++) await frame();
    await frame().then(frame); // Gradio sets a group's fields again just after it has drawn them.
    input()?.focus({ preventScroll: true });
    input()?.scrollIntoView({ block: "center" });
  }

  function inWords(name) {
    const [value, { label, secret }] = [values[name], fields[name]];
    if (typeof value === "boolean") return `${label}: ${value ? "on" : "off"}`;
    const text = [value].flat().join(", ");
    return `${label}: ${secret ? "set" : text.length > 48 ? `…${text.slice(-48)}` : text}`;
  }

  // No value is out of sight: a folded group lists those that are not the default, and any group those that do not apply.
  function summarise(group) {
    const given = Object.keys(fields).filter((name) => fields[name].idleIn === group.id && !trainwright.draft.same(values[name], fields[name].blank));
    const idle = given.filter((name) => !trainwright.draft.applies(name, values));
    const used = given.filter((name) => fields[name].group && !idle.includes(name));
    const lines = { "tw-folded": used.map(inWords).join(" · "), "tw-idle": idle.length ? `Does not apply, and is not used: ${idle.map(inWords).join(" · ")}` : "" };
    for (const [className, text] of Object.entries(lines)) {
      const line = group.querySelector(`:scope > .${className}`) ?? (text && group.appendChild(Object.assign(document.createElement("p"), { className })));
      if (line && line.textContent !== text) line.textContent = text;
    }
  }

  // Each error shows under its field too, as an attribute, which cannot become markup. A new one opens its group.
  function markErrors() {
    if (byId("answer").classList.contains("stale")) return; // The style sheet hides them, and keeps their room.
    const errors = [...document.querySelectorAll("#answer [data-kind=error]")].filter((error) => error.offsetParent);
    for (const field of document.querySelectorAll("[id^=field-]")) {
      const message = errors.find(({ dataset }) => `field-${dataset.key}` === field.id)?.querySelector("span").textContent;
      set(field, "data-error", message);
      for (const input of field.querySelectorAll("input, textarea")) {
        set(input, "aria-invalid", message && "true");
        set(input, "aria-description", message);
      }
    }
    const faulty = errors.map((error) => named(error.querySelector(":scope > [data-field]")?.dataset.field ?? "")).filter(Boolean);
    for (const name of faulty) if (!errorsSeen.has(name)) unfold(fields[name].group);
    errorsSeen = new Set(faulty);
  }

  function decorate(now = values) {
    if (!(values = now)) return;
    // The browser's own suggestions, which unlike Gradio's never replace what was typed.
    byId("field-model.name")?.querySelector("input")?.setAttribute("list", "models");
    byId("preset")?.querySelector("input")?.setAttribute("placeholder", "Choose a preset");
    for (const zone of document.querySelectorAll("#upload, #foreign")) {
      const button = zone.querySelector(".upload-container");
      if (button) set(button, "aria-label", zone.querySelector("label").textContent.trim());
    }
    // A list that scrolls would be a stop for Tab, and it closes as soon as it has the focus.
    for (const list of document.querySelectorAll("#new-run [role=listbox]")) set(list, "tabindex", "-1");
    markErrors();
    for (const title of document.querySelectorAll("#new-run .label-wrap")) {
      set(title, "aria-expanded", String(title.classList.contains("open")));
      set(title.querySelector(".icon"), "aria-hidden", "true");
      summarise(title.parentNode);
    }
  }

  // Gradio lets go of the focus when an option is chosen with Enter, and opens the list when it is given back.
  function keepFocus({ key, target }) {
    if (key !== "Enter" || !target.matches("#new-run [role=combobox]")) return;
    setTimeout(() => {
      if (document.activeElement !== document.body) return;
      target.focus();
      target.dispatchEvent(new KeyboardEvent("keydown", { key: "Escape", bubbles: true }));
    });
  }

  function watch(described) {
    fields = described;
    document.addEventListener("keydown", keepFocus, true);
    document.addEventListener("click", (event) => {
      const { field } = event.target.dataset;
      if (field) {
        event.preventDefault();
        goTo(field);
      }
      if (event.target.closest(".label-wrap")) frame().then(() => decorate());
    });
  }

  trainwright.fields = { watch, decorate, unfold };
})();
