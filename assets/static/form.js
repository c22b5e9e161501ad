// The New run form: when to ask for a check, and showing its errors under their fields.
(() => {
  let check;
  let checkTimer = null;

  // The answer is dimmed from a change until the check that follows it.
  function changed(inConfig) {
    document.getElementById("answer")?.classList.add("stale");
    if (inConfig) document.getElementById("answer")?.classList.remove("rehearsed");
    clearTimeout(checkTimer);
    checkTimer = setTimeout(() => {
      checkTimer = null;
      check ? check() : changed();
    }, 350);
  }

  function checked() {
    if (checkTimer === null) document.getElementById("answer").classList.remove("stale");
  }

  // A dry run's figures are shown until the config in the form changes.
  function rehearsing() {
    document.getElementById("answer").classList.add("rehearsed");
  }

  function form(element, trigger) {
    check = () => trigger("submit");
    element.addEventListener("click", ({ target }) => {
      if (target.dataset.fix) trigger("apply", { overrides: JSON.parse(target.dataset.fix) });
    });
    function mirror() {
      // The browser's own suggestions, which unlike Gradio's never replace what was typed.
      document.querySelector('[id="field-model.name"] input')?.setAttribute("list", "models");
      // Each error shows under its field too. As an attribute, it cannot become markup.
      const errors = [...element.querySelectorAll("[data-kind=error]")];
      for (const field of document.querySelectorAll("[id^=field-]")) {
        const error = errors.find(({ dataset }) => `field-${dataset.key}` === field.id);
        if (error) field.dataset.error = error.querySelector("span").textContent;
        else delete field.dataset.error;
      }
    }
    // The whole page is watched, since a folded group draws its fields only when it is opened.
    new MutationObserver(mirror).observe(document.body, { childList: true, subtree: true, characterData: true });
  }

  Object.assign(trainwright, { form, changed, checked, rehearsing });
})();
