// Keeps the live pages fresh. All of a page's state is in its address, so a reload or a new console loses nothing.
window.trainwright = (() => {
  // Changes only what differs, so that focus, selection and scrolling survive an update.
  function morph(current, next) {
    const children = [...next.childNodes];
    children.forEach((fresh, index) => {
      const old = current.childNodes[index];
      if (!old) current.append(fresh);
      else if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) old.replaceWith(fresh);
      else if (old.isEqualNode(fresh)) return;
      else if (old.nodeType !== Node.ELEMENT_NODE) old.nodeValue = fresh.nodeValue;
      else {
        for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
        for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
        if (old.type === "checkbox") old.checked = fresh.checked;
        morph(old, fresh);
      }
    });
    while (current.childNodes.length > children.length) current.lastChild.remove();
  }

  function float(id, text) {
    const box = document.getElementById(id) ?? document.body.appendChild(document.createElement("div"));
    return Object.assign(box, { id, textContent: text, hidden: !text });
  }

  let toastTimer;
  function toast(text) {
    float("tw-toast", text).setAttribute("role", "status");
    clearTimeout(toastTimer);
    toastTimer = setTimeout(() => float("tw-toast", ""), 8000);
  }

  async function post(button) {
    const { post: address, confirm: question } = button.dataset;
    if (question && !confirm(question)) return;
    toast("Working…");
    try {
      const answer = await (await fetch(address, { method: "POST" })).json();
      if (answer.errors) toast(answer.errors.map(({ key, message }) => `${key}: ${message}`).join("\n"));
      else if (answer.checked) toast([answer.ok ? "Verified." : "Damaged.", ...(answer.ok ? answer.checked : answer.problems)].join("\n"));
      else toast("");
    } catch {
      toast("The console did not answer. Try again once it is back.");
    }
  }

  function setParameter(control) {
    const query = new URLSearchParams(location.search);
    const name = control.dataset.param;
    if (control.type === "checkbox") control.checked ? query.append(name, control.value) : query.delete(name, control.value);
    else query.set(name, control.dataset.value ?? control.value);
    // With its path, since Gradio's <base> would send a bare query to the opening page.
    history.replaceState(null, "", `${location.pathname}?${query}`);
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

  function live(element, page, everyMs) {
    let timer;
    let latest = 0;
    async function refresh() {
      clearTimeout(timer);
      const mine = ++latest;
      let html = null;
      let fault = "The console is not answering. Runs go on without it, and this page will catch up.";
      try {
        const response = await fetch(`live/${page}${location.search}`);
        if (response.ok) html = await response.text();
        else if (response.status === 401) fault = "The console has a new token. Open the address that it printed.";
      } catch {}
      if (mine !== latest) return;
      float("tw-offline", html === null ? fault : "");
      if (html !== null) {
        morph(element.querySelector(".live"), Object.assign(document.createElement("template"), { innerHTML: html }).content);
        document.title = [element.querySelector("[data-title]")?.dataset.title, "Trainwright"].filter(Boolean).join(" · ");
      }
      timer = setTimeout(refresh, document.hidden ? 10 * everyMs : everyMs);
    }
    element.addEventListener("click", async (event) => {
      const target = event.target.closest("[data-post], [data-value]");
      if (!target) return;
      event.preventDefault();
      target.dataset.post ? await post(target) : setParameter(target);
      refresh();
    });
    element.addEventListener("input", (event) => {
      setParameter(event.target);
      refresh();
    });
    element.addEventListener("pointermove", showReadings);
    element.addEventListener("pointerleave", showReadings);
    document.addEventListener("visibilitychange", refresh);
    refresh();
  }

  let check;
  let checkTimer = null;

  // The New run form's answer is dimmed from a change until the check that follows it.
  function changed() {
    document.getElementById("answer")?.classList.add("stale");
    clearTimeout(checkTimer);
    checkTimer = setTimeout(() => {
      checkTimer = null;
      check ? check() : changed();
    }, 350);
  }

  function checked() {
    if (checkTimer === null) document.getElementById("answer").classList.remove("stale");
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

  return { live, form, changed, checked };
})();
