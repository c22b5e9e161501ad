// The Run page's "Train more" form keeps its values in the address. `pages/run/extending.py` lays it out.
(() => {
  function keep(changes) {
    trainwright.setQuery(changes);
    return trainwright.refresh();
  }

  function kept(names) {
    const query = new URLSearchParams(location.search);
    return names.map((name) => query.get(name) ?? { __type__: "update" });
  }

  function focus() {
    const box = document.querySelector("#more-total input");
    if (box?.checkVisibility()) box.focus();
    else if (document.getElementById("training-more")) requestAnimationFrame(focus); // Gradio is still starting.
  }

  async function close() {
    await keep({ more: "" });
    document.getElementById("train-more")?.focus();
  }

  function follow(id) {
    if (!id) return;
    document.getElementById("more").inert = true; // A second click would start a second run.
    trainwright.setQuery({ more: "" });
    location.href = `run?id=${encodeURIComponent(id)}`;
  }

  // Not Gradio's own event, which stops once it has lost the console.
  document.addEventListener("input", ({ target }) => {
    const name = target.closest?.("#more-total, #more-from, #more-rate")?.id.slice("more-".length);
    if (name) keep({ [name]: target.value });
  });
  document.addEventListener("click", ({ target }) => {
    if (target.id === "train-more") target.ariaExpanded === "true" ? focus() : keep({ more: "open" });
  });
  document.addEventListener("keydown", ({ target, key }) => {
    if (key === "Escape" && target.closest?.("#more") && target.ariaExpanded !== "true") close();
  }, true);

  let wasOpen = false;
  document.addEventListener("tw-drawn", () => {
    const isOpen = document.getElementById("training-more") !== null;
    if (isOpen && !wasOpen) focus();
    wasOpen = isOpen;
  });
  addEventListener("pageshow", () => document.getElementById("more")?.removeAttribute("inert"));

  trainwright.more = { keep, kept, close, follow };
})();
