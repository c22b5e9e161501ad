// The lines that serve a model: their Copy buttons, and those of a kept export, which are fetched when opened.
(() => {
  document.addEventListener("click", async ({ target }) => {
    const source = document.getElementById(target.closest(".tw [data-copy]")?.dataset.copy);
    if (!source) return;
    let copied = true;
    try {
      await navigator.clipboard.writeText(source.textContent);
    } catch {
      // A console that is reached over plain HTTP from another machine has no `navigator.clipboard`.
      getSelection().selectAllChildren(source);
      copied = document.execCommand("copy");
    }
    trainwright.toast(copied ? "Copied." : "The browser did not allow copying. The lines are selected.", copied ? 2 : 8);
  });

  document.addEventListener("toggle", async ({ target }) => {
    if (!target.open || !target.dataset.serving) return;
    const html = await trainwright.fetchPage(target.dataset.serving);
    if (html !== null) trainwright.redraw(target.lastElementChild, html);
  }, true);
})();
