// The panel of a step's rows: it comes into view when it opens, Escape closes it, and the focus is never dropped.
(() => {
  let panel = null;
  let opener = null;
  let isFirstDraw = true;
  let pagedBy = null;

  // Its control has gone, and the focus rests on what held it.
  const isAdrift = () => document.activeElement.tabIndex < 0;

  // The pager is loaded with the rows, so each page has a new one.
  const loading = new MutationObserver(() => {
    const part = panel?.querySelector(".step-rows-part:has(ol)");
    if (!part) return;
    // A long prompt would hide the reply.
    for (const text of part.querySelectorAll("pre")) {
      const start = text.querySelector("mark")?.offsetTop ?? (text.matches(".prompts :not(.reference) > pre") ? text.scrollHeight : 0);
      if (start > text.clientHeight - 40) text.scrollTop = start - 60;
    }
    document.documentElement.style.setProperty("--step-rows-height", `${part.offsetHeight}px`);
    if (isAdrift()) document.getElementById(pagedBy)?.focus({ preventScroll: true });
    pagedBy = null;
  });

  document.addEventListener("tw-drawn", () => {
    const [before, now] = [panel, document.getElementById("step-rows")];
    panel = now;
    if (now && now !== before) loading.observe(now, { childList: true, subtree: true });
    if (now && !before && !isFirstDraw) {
      opener = document.activeElement;
      now.focus({ preventScroll: true });
      now.scrollIntoView({ block: "nearest" });
    }
    if (before && !now) {
      loading.disconnect();
      if (isAdrift()) (opener?.isConnected ? opener : document.getElementById("choose-step"))?.focus({ preventScroll: true });
    }
    isFirstDraw = false;
  });

  document.addEventListener("click", ({ target }) => {
    pagedBy = target.closest?.("#step-rows .pager button")?.id ?? null;
  });

  document.addEventListener("keydown", ({ key, target }) => {
    if (key === "Escape" && panel?.contains(target)) document.getElementById("step-rows-close").click();
  });
})();
