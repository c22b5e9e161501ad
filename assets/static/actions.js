// The buttons and forms of the live pages. Each sends one request to the HTTP API, and shows the answer as text.
(() => {
  const NO_ANSWER = "The console did not respond. Try again once it is back.";

  let toastTimer;
  function toast(text, seconds = 8) {
    trainwright.float("tw-toast", text).setAttribute("role", "status");
    clearTimeout(toastTimer);
    if (seconds) toastTimer = setTimeout(() => trainwright.float("tw-toast", ""), 1000 * seconds);
  }

  function request(address, method, body, signal) {
    const json = body && { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
    return fetch(address, { method, signal, ...json });
  }

  const explained = ({ key, message }) => (key ? `${key}: ${message}` : message);

  // The answer; or `refusals`, which are sentences.
  async function send(address, method, body) {
    try {
      const response = await request(address, method, body);
      const answer = response.status === 204 ? {} : await response.json();
      return response.ok ? answer : { refusals: answer.errors.map(explained) };
    } catch {
      return { refusals: [NO_ANSWER] };
    }
  }

  // The backend marks commands with backticks.
  function node(tag, className, text) {
    const made = Object.assign(document.createElement(tag), { className });
    made.append(...text.split("`").map((piece, index) => (index % 2 ? node("code", "", piece) : piece)));
    return made;
  }

  // As `units.size` words it.
  function size(amount, [unit, ...larger] = ["B", "KiB", "MiB", "GiB", "TiB"]) {
    if (amount >= 1000 && larger.length) return size(amount / 1024, larger);
    return `${amount.toFixed(amount < 100 && unit !== "B" ? 1 : 0)} ${unit}`;
  }

  const inFlight = new Set();

  // Returns the answer, if the button was heeded.
  async function press(button) {
    const { post, method = "POST", body, confirm: question, busy = "Working…", done = "" } = button.dataset;
    const asked = [method, post, body].join();
    if (inFlight.has(asked) || (question && !confirm(question))) return;
    inFlight.add(asked);
    toast(busy, 0);
    const answer = await send(post, method, body && JSON.parse(body));
    inFlight.delete(asked);
    if (answer.refusals) return void toast(answer.refusals.join("\n"));
    if (answer.headline) toast([answer.headline, ...answer.problems].join("\n"));
    else if (answer.removed || answer.groups) toast([`Freed ${size(answer.freed_bytes)}.`, ...(answer.problems ?? []).map(explained)].join("\n"));
    else toast(done);
    return answer;
  }

  function fieldsOf(form, without = "") {
    const filled = [...form.elements].filter(({ name, value, dataset }) => name && !without.split(" ").includes(name) && (value || "mayBeEmpty" in dataset));
    return Object.fromEntries(filled.map((field) => [field.name, field.type === "checkbox" ? field.checked : field.value]));
  }

  function verdictNodes({ ok, outcome, headline, problems, levels }, repairedAs) {
    const table = node("div", "levels", "");
    for (const level of levels) {
      const result = node("span", "", level.outcome);
      result.dataset.outcome = level.outcome;
      table.append(node("b", "", `${level.number}. ${level.name}`), result, node("p", "", level.summary));
    }
    const words = ok ? `The repaired copy is in ${repairedAs}. ${headline}` : headline;
    const heading = node("b", { passed: "good", failed: "bad" }[outcome] ?? "warn", words);
    return [heading, ...problems.map((problem) => node("p", "notice error", problem)), table];
  }

  // A job's progress and result are the page's to show, so the form shows only a refusal or a repair's verdict.
  async function submit(form, button) {
    const output = form.querySelector("[data-answer]");
    const sent = fieldsOf(form, button.dataset.without);
    output.replaceChildren(...(button.dataset.busy ? [node("p", "faint", button.dataset.busy)] : []));
    const answer = await send(button.getAttribute("formaction") ?? form.getAttribute("action"), form.dataset.method ?? "POST", sent);
    const refusals = answer.refusals?.map((words) => node("p", "notice error", words));
    output.replaceChildren(...(refusals ?? (answer.levels ? verdictNodes(answer, sent.to) : [])));
    return !refusals;
  }

  async function* jsonLines(response) {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let chunk; !(chunk = await reader.read()).done; ) {
      const lines = (rest + chunk.value).split("\n");
      rest = lines.pop();
      yield* lines.map((line) => JSON.parse(line));
    }
  }

  const chosenFiles = (form) => [...(form.querySelector("input[type=file]")?.files ?? [])];

  function dataUrl(file) {
    return new Promise((resolve, reject) => {
      const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
      reader.readAsDataURL(file);
    });
  }

  function showChosen(form) {
    const place = form.querySelector("[data-chosen]");
    for (const image of place.querySelectorAll("img")) URL.revokeObjectURL(image.src);
    const images = chosenFiles(form).map((file) => Object.assign(new Image(), { src: URL.createObjectURL(file), alt: file.name }));
    const remove = Object.assign(node("button", "button", "Remove"), { type: "button" });
    remove.onclick = () => {
      form.querySelector("input[type=file]").value = "";
      showChosen(form);
    };
    place.replaceChildren(...images, remove);
    place.hidden = !images.length;
  }

  // The playground. Stopping, or leaving the page, drops the connection, and that ends the answer.
  async function ask(form) {
    const [stop, answers, leaving] = [form.querySelector("[data-stop]"), form.querySelector(".columns"), new AbortController()];
    const say = (textContent, failed) => Object.assign(form.querySelector("output"), { textContent, className: `grow ${failed ? "bad" : "faint"}` });
    Object.assign(stop, { disabled: false, onclick: () => leaving.abort() });
    say("Asking…");
    try {
      const images = await Promise.all(chosenFiles(form).map(dataUrl)).catch(() => null);
      if (!images) return say("An image could not be read. Choose it again.", true);
      const response = await request(form.getAttribute("action"), "POST", { prompt: "", ...fieldsOf(form), images }, leaving.signal);
      if (!response.ok) return say((await response.json()).errors.map(explained).join(" "), true);
      for await (const update of jsonLines(response)) {
        if (!form.isConnected) return leaving.abort();
        say(update.status, update.failed);
        answers.hidden = false;
        for (const part of answers.querySelectorAll("[data-part]")) part.textContent = update[part.dataset.part];
      }
    } catch {
      leaving.signal.aborted ? say("Stopped.") : say(NO_ANSWER, true);
    } finally {
      stop.disabled = true;
    }
  }

  // The second click of a double click would land on whatever has taken the first one's place.
  function holdBack(event) {
    const button = event.target.closest(".tw :is(button[data-post], form button, [data-writes])");
    if (!button) return;
    const readOnly = "writes" in button.dataset && document.getElementById("read-only")?.dataset.cause;
    if (readOnly) toast(readOnly);
    if (!readOnly && event.detail < 2) return;
    event.preventDefault();
    event.stopPropagation();
  }
  document.addEventListener("click", holdBack, true);

  function actions(element, refresh, go, setParameter) {
    // Whoever stays on the page is taken to the job's link when it appears. Anyone else finds it on the Jobs page.
    let awaited = null;
    new MutationObserver(() => {
      const link = awaited?.page === location.href && document.getElementById(awaited.link);
      if (!link) return;
      awaited = null;
      location.href = link.href;
    }).observe(element, { childList: true, subtree: true });

    element.addEventListener("click", async ({ target }) => {
      const button = target.closest("button[data-post]");
      if (!button) return;
      const { then, follow } = button.dataset; // A redraw may give the button another task meanwhile.
      const page = location.href;
      const answer = await press(button);
      if (!answer || page !== location.href) return refresh();
      then ? go(new URL(then, document.baseURI)) : refresh();
      if (follow) awaited = { page: location.href, link: `${follow}-${answer.id}` };
    });
    element.addEventListener("change", ({ target }) => target.matches("#playground input[type=file]") && showChosen(target.form));
    element.addEventListener("keydown", ({ key, ctrlKey, metaKey, target }) => {
      const close = target.form?.querySelector("[data-close]");
      if (close && key === "Escape") close.click();
      if (close && key === "Enter" && (ctrlKey || metaKey)) target.form.querySelector(".primary").click();
    });
    element.addEventListener("submit", async (event) => {
      const { target: form, submitter: button } = event;
      event.preventDefault();
      button.disabled = true;
      const isDone = await (form.dataset.show === "answers" ? ask(form) : submit(form, button));
      button.disabled = false;
      const close = form.querySelector("[data-close]");
      if (isDone && close && form.isConnected) setParameter(close);
      refresh();
    });
  }

  Object.assign(trainwright, { actions, press });
})();
