// A redraw must not put another task under the pointer or the focus, nor lose the focus.
(() => {
  const HOLD_MS = 1000;
  const ACTION = ".tw button[data-post]";
  // Pin and Unpin have the same target, as do two moves of one run.
  const targetOf = (element) => element?.dataset.post && element.dataset.post.split("?")[0] + (element.dataset.body ?? "");

  // A button that comes under a resting pointer is held back for a moment: the click was meant for what was there.
  let pointer = null;
  let held = null;
  let timer;
  const underPointer = () => pointer && document.elementFromPoint(pointer.x, pointer.y)?.closest(ACTION);

  function hold() {
    clearTimeout(timer);
    if (held && Date.now() >= held.until) held = null;
    for (const button of document.querySelectorAll(`${ACTION}[aria-disabled]`)) button.removeAttribute("aria-disabled");
    if (!held) return;
    for (const button of document.querySelectorAll(ACTION)) if (targetOf(button) === held.target) button.setAttribute("aria-disabled", "true");
    timer = setTimeout(hold, Math.max(50, held.until - Date.now()));
  }

  function watchPointer() {
    const target = targetOf(underPointer());
    if (target && target !== pointer.target) held = { target, until: Date.now() + HOLD_MS };
    if (pointer) pointer.target = target;
    hold();
  }

  for (const kind of ["pointermove", "pointerdown"]) {
    document.addEventListener(kind, ({ clientX: x, clientY: y, target }) => (pointer = { x, y, target: targetOf(target.closest?.(ACTION)) }), true);
  }

  // One that is scrolled under the pointer is meant.
  document.addEventListener("wheel", () => (pointer = null), { capture: true, passive: true });

  // The focus stays with its control. If that is gone or has another target, it rests on what held it, where Enter does nothing.
  let focus = null;

  function remember(element) {
    const around = [];
    for (let each = element.parentElement; each?.closest(".live"); each = each.parentElement) if (each.id || each.matches(".live")) around.push(each);
    focus = element.closest(".live") && { element, id: element.id, target: targetOf(element), around };
  }

  const again = (element) => (element.isConnected ? element : element.id && document.getElementById(element.id));

  function keepFocus() {
    if (!focus || ![document.body, focus.element].includes(document.activeElement)) return;
    const same = again(focus.element);
    const isUsable = same && !same.disabled && same.checkVisibility() && targetOf(same) === focus.target;
    const next = isUsable ? same : focus.around.map(again).find((each) => each && each.checkVisibility());
    if (!next) return;
    if (next.tabIndex < 0 && !next.hasAttribute("tabindex")) next.tabIndex = -1;
    if (next !== document.activeElement) next.focus({ preventScroll: true });
  }

  document.addEventListener("focusin", ({ target }) => remember(target));
  document.addEventListener("pointerdown", ({ target }) => target.closest?.(":focus") || (focus = null), true);
  document.addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.target.closest?.(".tw button, .tw a") && event.preventDefault(), true);

  // Parts that load by themselves change the page too, so it is watched as a whole.
  new MutationObserver((changes) => {
    if (!changes.some(({ target }) => target instanceof HTMLElement && target.closest(".live"))) return;
    watchPointer();
    keepFocus();
  }).observe(document.documentElement, { subtree: true, childList: true, attributeFilter: ["data-post", "disabled", "hidden", "tabindex"] });
  document.addEventListener("tw-drawn", watchPointer);
})();
