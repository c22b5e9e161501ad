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

  const redraw = (element, html) => morph(element, Object.assign(document.createElement("template"), { innerHTML: html }).content);

  // Null, with a notice at the top of the window, if the console does not answer. `matters` may waive the notice.
  async function fetchPage(address, options, matters = () => true) {
    let html = null;
    let fault = "The console is not responding. Runs and jobs continue without it, and this page will update when it is back.";
    try {
      const response = await fetch(address, options);
      if (response.ok) html = await response.text();
      else if (response.status === 401) fault = "The console has a new token. Open the address that it printed.";
      else if (response.status === 500) fault = "The console could not draw this page. Its terminal has the error.";
    } catch {}
    if (matters()) float("tw-offline", html === null ? fault : "");
    return html;
  }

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

  function setParameter(control) {
    const query = new URLSearchParams(location.search);
    const name = control.dataset.param;
    const value = control.dataset.value ?? control.value;
    if (control.type === "checkbox") control.checked ? query.append(name, value) : query.delete(name, value);
    else {
      query.delete("start"); // Another search or order begins at its first page.
      value ? query.set(name, value) : query.delete(name);
    }
    // With its path, since Gradio's <base> would send a bare query to the opening page.
    history.replaceState(null, "", `${location.pathname}?${query}`.replace(/\?$/, ""));
  }

  function showReadings(event) {
    const plot = event.target.closest(".plot");
    if (!plot) return void float("tw-readings", "");
    const box = plot.getBoundingClientRect();
    const x = (100 * (event.clientX - box.left)) / box.width;
    const lines = [...plot.querySelectorAll("polyline")].filter((line) => line.points.length);
    const readings = lines.map((line) => {
      const distances = Array.from(line.points, (point) => Math.abs(point.x - x));
      return `${line.dataset.name}, ${line.dataset.readings.split("|")[distances.indexOf(Math.min(...distances))]}`;
    });
    const tip = float("tw-readings", readings.join("\n"));
    tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 8)}px`;
    tip.style.top = `${event.clientY + 16}px`;
  }

  // `pages` gives each live page's pace, and the link of the header that it lies under.
  function live(element, pages) {
    const pageOf = (address) => address.pathname.replace(/\/$/, "").split("/").pop();
    let timer;
    let latest = 0;
    let shown = null;
    let moved = false;

    function draw(page, html) {
      if (moved) {
        element.replaceChildren();
        scrollTo(0, 0);
        float("tw-readings", "");
        for (const link of document.querySelectorAll(".tw.top nav a")) {
          link.ariaCurrent = link.getAttribute("href") === pages[page].section ? "page" : null;
        }
      } else if (html === shown) return;
      [shown, moved] = [html, false];
      redraw(element, html);
      const readOnly = element.querySelector("#read-only")?.dataset.cause;
      if (readOnly) for (const button of element.querySelectorAll("[data-writes]")) button.title = readOnly;
      for (const field of element.querySelectorAll("[data-focus]")) {
        delete field.dataset.focus;
        field.focus();
        field.setSelectionRange(field.type === "text" ? 0 : field.value.length, field.value.length);
      }
      for (const part of element.querySelectorAll("[data-load]:not([data-asked])")) load(part);
      for (const place of element.querySelectorAll("[data-root]:empty")) place.textContent = new URL(".", document.baseURI);
      document.title = [element.querySelector("[data-title]")?.dataset.title, "Trainwright"].filter(Boolean).join(" · ");
    }

    async function refresh(polling = false) {
      clearTimeout(timer);
      const [mine, page, began] = [++latest, pageOf(location), performance.now()];
      const options = { headers: polling ? { "X-Poll": "1" } : {} };
      const html = await fetchPage(`live/${page}${location.search}`, options, () => mine === latest);
      if (mine !== latest) return;
      if (html !== null) draw(page, html);
      const indexing = html !== null && element.querySelector("#indexing") !== null;
      const pause = document.hidden ? 10 * pages[page].everyMs : indexing ? 0 : pages[page].everyMs;
      timer = setTimeout(refresh, Math.max(100, pause - (performance.now() - began)), !indexing);
    }

    // From one live page to another without loading Gradio again.
    function go(address) {
      if (address) history.pushState(null, "", address);
      moved = true;
      refresh();
    }

    document.addEventListener("click", (event) => {
      const link = event.target.closest(".tw a[href]:not([download], [target], [data-param])");
      if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
      if (!Object.hasOwn(pages, link.getAttribute("href").split("?")[0])) return;
      event.preventDefault();
      go(link.href);
    });
    addEventListener("popstate", () => go());
    element.addEventListener("click", (event) => {
      const target = event.target.closest("[data-value]");
      if (!target) return;
      event.preventDefault();
      setParameter(target);
      refresh();
    });
    element.addEventListener("input", ({ target }) => {
      if (!target.dataset.param) return;
      setParameter(target);
      refresh();
    });
    element.addEventListener("pointermove", showReadings);
    element.addEventListener("pointerleave", showReadings);
    document.addEventListener("visibilitychange", () => refresh());
    trainwright.actions(element, refresh, go, setParameter);
    refresh();
  }

  Object.assign(trainwright, { live, float, redraw, fetchPage });
})();
