// The Log tab. It follows the end only while it is scrolled there; otherwise the address holds its first line.
(() => {
  const TYPING_MS = 300;
  const BEFORE_A_MATCH_BYTES = 1 << 14;
  const box = () => document.getElementById("log");
  const asked = (name) => new URLSearchParams(location.search).get(name);
  const isAtBottom = (log) => log.scrollHeight - log.scrollTop - log.clientHeight < 4;
  const isSelecting = (log) => !getSelection().isCollapsed && log.contains(getSelection().anchorNode);

  let moving = 0;
  // `place` scrolls the lines once they are drawn.
  async function show(changes, place) {
    trainwright.setQuery(changes);
    moving++;
    await trainwright.refresh();
    if (box()) place?.(box());
    requestAnimationFrame(() => moving--);
  }

  const toBottom = (log) => (log.scrollTop = log.scrollHeight);

  function toLine(log, offset, share) {
    const line = document.getElementById(`line-${offset}`);
    if (line) log.scrollTop = line.offsetTop - share * log.clientHeight;
    return line;
  }

  function holdOrFollow() {
    const log = box();
    if (!log) return;
    const isRead = !isAtBottom(log) || isSelecting(log);
    if (isRead && asked("from") === null) show({ from: log.dataset.start });
    else if (!isRead && !moving && asked("from") !== null && !asked("line") && "atEnd" in log.dataset) show({ from: "" });
  }

  document.addEventListener("scroll", ({ target }) => target.id === "log" && holdOrFollow(), true);
  document.addEventListener("selectionchange", () => box() && isSelecting(box()) && holdOrFollow());

  addEventListener("resize", () => box() && asked("from") === null && toBottom(box()));

  let drawn = null;
  document.addEventListener("tw-drawn", () => {
    const log = box();
    if (log && asked("from") === null) toBottom(log);
    else if (log && log !== drawn) toLine(log, asked("line"), 0.4);
    drawn = log;
  });

  document.addEventListener("click", ({ target }) => {
    const button = target.closest("[data-log-from], .matches [data-line]");
    if (!button) return;
    const { logFrom: from, logAbove: above, line } = button.dataset;
    if (line) show({ from: String(Math.max(0, line - BEFORE_A_MATCH_BYTES)), line }, (log) => toLine(log, line, 0.4));
    else if (above) show({ from, line: "" }, (log) => toLine(log, above, 1) || toBottom(log));
    else show({ from, line: "" }, from ? (log) => (log.scrollTop = 0) : toBottom);
  });

  // Each search may read the whole file, so it waits for a pause in the typing. Enter searches again, as the log grows.
  let typing;
  function search(input, again) {
    clearTimeout(typing);
    const results = document.querySelector(".log-search");
    if (!(again && results && input.value === asked("find") && !asked("after"))) return show({ find: input.value, after: "", line: "" });
    trainwright.fetchPage(results.dataset.load).then((html) => html === null || trainwright.redraw(results, html));
  }

  document.addEventListener("input", ({ target }) => {
    if (target.id !== "log-find") return;
    clearTimeout(typing);
    typing = setTimeout(search, TYPING_MS, target);
  });

  document.addEventListener("keydown", (event) => {
    const { target, key } = event;
    if (target.id === "log-find" && key === "Enter" && !event.repeat) search(target, true);
    const next = target.matches?.(".matches button") && { ArrowDown: target.nextElementSibling, ArrowUp: target.previousElementSibling }[key];
    if (!next) return;
    event.preventDefault();
    next.focus();
  });
})();
