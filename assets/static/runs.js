// Selecting runs, opening and closing what renames, annotates and removes them, and the Run page's tabs.
(() => {
  const { assign } = Object;
  const byId = (id) => document.getElementById(id);
  const selected = () => new URLSearchParams(location.search).getAll("id");
  const ticks = () => [...document.querySelectorAll("#runs tbody .tick input")];

  function change(changes) {
    trainwright.setQuery(changes);
    return trainwright.refresh();
  }

  // The address has those of other pages and searches too.
  function select(boxes, checked) {
    const ids = boxes.map((box) => assign(box, { checked }).value);
    const id = checked ? [...new Set([...selected(), ...ids])] : selected().filter((each) => !ids.includes(each));
    change(id.length ? { id } : { id, edit: "", name: "" });
  }

  let lastTicked = null;
  document.addEventListener("click", ({ target, shiftKey }) => {
    if (target.id === "select-page") select(ticks(), target.checked);
    if (target.id === "select-none") select(ticks().concat(selected().map((value) => ({ value }))), false);
    if (!target.matches("#runs tbody .tick input")) return;
    const [first, last] = [ticks().indexOf(target), ticks().findIndex(({ value }) => value === lastTicked)].sort((a, b) => a - b);
    select(shiftKey && first >= 0 ? ticks().slice(first, last + 1) : [target], target.checked);
    lastTicked = target.value;
  });

  // What is typed is kept until it is saved or cancelled: Gradio reloads a page whose request found no console.
  let editing = null;
  const draftKey = () => `trainwright ${editing} of ${byId("ticked") ? "the selected runs" : selected()}`;
  document.addEventListener("input", ({ target, isTrusted }) => {
    if (!isTrusted || !target.closest(`#relabel-${editing}`)) return;
    sessionStorage.setItem(draftKey(), target.value);
    if (byId("new-names")) change({ name: target.value });
  });

  function openEditor() {
    const heading = document.querySelector("[data-editing]");
    if (heading?.dataset.editing !== editing) return;
    const box = editing === "removal" ? heading : document.querySelector(`#relabel-${editing} :is(input, textarea)`);
    if (!box?.checkVisibility()) return requestAnimationFrame(openEditor); // Gradio is still starting.
    if (editing === "removal") return box.focus();
    box.value = sessionStorage.getItem(draftKey()) ?? heading.dataset.text;
    box.dispatchEvent(new Event("input", { bubbles: true }));
    box.focus();
    if (editing === "name") box.select();
  }

  async function closeEditor() {
    const opener = `edit-${editing}`;
    sessionStorage.removeItem(draftKey());
    await change({ edit: "", name: "" });
    (byId(opener) ?? byId("select-page"))?.focus();
  }

  document.addEventListener("tw-drawn", () => {
    const before = editing;
    editing = document.querySelector("[data-editing]")?.dataset.editing ?? null;
    if (editing && editing !== before) openEditor();
    const [all, boxes] = [byId("select-page"), ticks()];
    if (all) all.indeterminate = !all.checked && boxes.some(({ checked }) => checked);
  });

  document.addEventListener("tw-pressed", ({ detail: answer }) => {
    if (editing !== "removal" || !answer.runs) return;
    const gone = new Set(answer.runs.filter(({ removed }) => removed).map(({ run_id }) => run_id));
    trainwright.setQuery({ id: selected().filter((id) => !gone.has(id)) });
    closeEditor();
  });

  document.addEventListener("click", ({ target }) => {
    const edit = target.closest("[data-edit]")?.dataset.edit;
    if (edit) edit === editing ? openEditor() : change({ edit });
    else if (target.closest("[data-close-editor]")) closeEditor();
  });

  function moveTab(tab, key) {
    const tabs = [...tab.parentElement.querySelectorAll("[role=tab]")];
    const index = { ArrowLeft: tabs.indexOf(tab) - 1, ArrowRight: (tabs.indexOf(tab) + 1) % tabs.length, Home: 0, End: -1 }[key];
    if (index === undefined) return false;
    tabs.at(index).focus();
    tabs.at(index).click();
    return true;
  }

  document.addEventListener("keydown", (event) => {
    const { target, key } = event;
    if (event.altKey || event.ctrlKey || event.metaKey || event.isComposing || !target.closest) return;
    if (key === "Escape" && target.closest("#relabel")) byId("relabel-cancel").click();
    else if (key === "Escape" && target.closest("[data-editing]")) closeEditor();
    else if (key === "Enter" && target.closest("#runs .tick")) document.querySelector("#edit-name")?.focus();
    else if (!(target.matches("#run-tabs [role=tab]") && moveTab(target, key))) return;
    event.preventDefault();
  });

  assign(trainwright, { closeEditor });
})();
