// Keeps the live pages fresh. All of a page's state is in its address, so a reload or a new console loses nothing.
(() => {
  // Changes only what differs, so that focus, selection and scrolling survive an update.
  function morph(current, next) {
    const children = [...next.childNodes];
    const wanted = new Set(children.map(({ id }) => id).filter(Boolean));
    const known = new Map([...current.children].map((child) => [child.id, child]));
    children.forEach((fresh, index) => {
      // An element with an id stays itself, whatever comes or goes before it: someone may be typing in it.
      const itself = fresh.id && known.get(fresh.id);
      while (itself?.parentNode === current && itself !== current.childNodes[index]) current.childNodes[index].remove();
      known.delete(fresh.id);
      const old = current.childNodes[index];
      if (!old) current.append(fresh);
      else if (old.id !== fresh.id && wanted.has(old.id)) old.before(fresh);
      else if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) old.replaceWith(fresh);
      else if (old.nodeType !== Node.ELEMENT_NODE) {
        if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
      } else if (!old.hasAttribute("data-keep") && !old.isEqualNode(fresh)) {
        if (old.nodeName === "DETAILS") fresh.open = old.open;
        for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
        for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
        if (old.type === "checkbox") old.checked = fresh.checked;
        if (old.nodeName === "OPTION") old.selected = fresh.hasAttribute("selected");
        morph(old, fresh);
      }
    });
    while (current.childNodes.length > children.length) current.lastChild.remove();
  }

  const parse = (innerHTML) => trainwright.inLocalTime(Object.assign(document.createElement("template"), { innerHTML }).content);
  const redraw = (element, html) => morph(element, parse(html));

  // `html` is null, with a notice at the top of the window, if the console does not answer. `matters` may waive the notice.
  async function answerOf(address, options, matters = () => true) {
    let [html, headers] = [null, null];
    let fault = "The console is not responding. Runs and jobs continue without it, and this page will update when it is back.";
    try {
      const response = await fetch(address, options);
      if (response.ok) [html, headers] = [await response.text(), response.headers];
      else if (response.status === 401) fault = "The console has a new token. Open the address that it printed.";
      else if (response.status === 500) fault = "The console could not draw this page. It has printed the error, and will try again.";
    } catch {}
    if (matters()) float("tw-offline", html === null ? fault : "");
    return { html, headers };
  }

  const fetchPage = async (...request) => (await answerOf(...request)).html;

  // A part that is too slow to draw at each poll. One that says `data-again` is waiting for something to change.
  async function load(part) {
    part.dataset.asked = "";
    const html = await fetchPage(part.dataset.load);
    if (html !== null) redraw(part, html);
    if (part.isConnected && (html === null || part.querySelector("[data-again]"))) setTimeout(load, 2000, part);
  }

  function float(id, text) {
    const box = document.getElementById(id) ?? document.body.appendChild(document.createElement("div"));
    if (box.textContent !== text || box.id !== id) Object.assign(box, { id, textContent: text, hidden: !text });
    return box;
  }

  // Each change is a name and its value, which if empty takes the name out. It does not redraw.
  function setQuery(changes) {
    const query = new URLSearchParams(location.search);
    for (const [name, value] of Object.entries(changes)) {
      query.delete(name);
      for (const each of [value].flat().filter(Boolean)) query.append(name, each);
    }
    // With its path, since Gradio's <base> would send a bare query to the opening page.
    history.replaceState(null, "", `${location.pathname}?${query}`.replace(/\?$/, ""));
  }

  function setParameter(control) {
    const name = control.dataset.param;
    const value = control.dataset.value ?? control.value;
    // Another search or order begins at its first page.
    if (control.type !== "checkbox") return setQuery({ start: "", [name]: value });
    const others = new URLSearchParams(location.search).getAll(name).filter((each) => each !== value);
    setQuery({ [name]: control.checked ? [...others, value] : others });
  }

  const regions = new Set();
  let page = null;
  let timer;
  let latest = 0;
  let shown = null;
  let version = ""; // Of what is shown. While it holds, the console answers with nothing.

  function draw() {
    const whole = parse(shown);
    const parts = { main: whole };
    for (const part of whole.querySelectorAll("template[data-region]")) {
      parts[part.dataset.region] = part.content;
      part.remove();
    }
    for (const region of regions) morph(region, parts[region.dataset.region] ?? parse(""));
    const readOnly = document.getElementById("read-only")?.dataset.cause;
    if (readOnly) for (const button of document.querySelectorAll("[data-writes]")) button.title = readOnly;
    for (const part of document.querySelectorAll("[data-load]:not([data-asked])")) load(part);
    for (const place of document.querySelectorAll("[data-root]:empty")) place.textContent = new URL(".", document.baseURI);
    document.title = [document.querySelector(".live [data-title]")?.dataset.title, "Trainwright"].filter(Boolean).join(" · ");
    document.dispatchEvent(new Event("tw-drawn"));
  }

  async function refresh(polling = false) {
    if (!page) return;
    clearTimeout(timer);
    const [mine, began] = [++latest, performance.now()];
    const options = { headers: { "X-Version": version, ...(polling === true && { "X-Poll": "1" }) } };
    const { html, headers } = await answerOf(page.address + location.search, options, () => mine === latest);
    if (mine !== latest) return;
    if (html) {
      [shown, version] = [html, headers.get("X-Version")];
      draw();
    }
    const indexing = html !== null && document.getElementById("indexing") !== null;
    const pause = document.hidden ? 10 * page.everyMs : indexing ? 0 : page.everyMs;
    timer = setTimeout(refresh, Math.max(100, pause - (performance.now() - began)), !indexing);
  }

  function region(element) {
    regions.add(element);
    if (shown !== null) draw();
  }

  function live(address, everyMs) {
    page = { address, everyMs };
    document.addEventListener("click", (event) => {
      const target = event.target.closest(".live [data-param][data-value]");
      if (!target) return;
      event.preventDefault();
      setParameter(target);
      refresh();
    });
    document.addEventListener("input", ({ target }) => {
      if (!target.dataset.param) return;
      setParameter(target);
      refresh();
    });
    document.addEventListener("visibilitychange", () => refresh());
    refresh();
  }

  document.addEventListener("click", ({ target }) => {
    const content = target.id === "skip" && document.querySelector(".live, #new-run");
    if (content) Object.assign(content, { tabIndex: -1 }).focus({ preventScroll: true });
  });

  Object.assign(trainwright, { live, region, refresh, setQuery, float, redraw, fetchPage });
})();
