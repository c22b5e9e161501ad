// The buttons and forms of the live pages. Each sends one request to the HTTP API, and shows the answer as text.
(() => {
  const NO_ANSWER = { errors: [{ key: "", message: "The console did not respond. Try again once it is back." }] };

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

  async function send(address, method, body) {
    try {
      const response = await request(address, method, body);
      return response.status === 204 ? {} : await response.json();
    } catch {
      return NO_ANSWER;
    }
  }

  const explained = ({ key, message }) => (key ? `${key}: ${message}` : message);

  // The backend marks commands with backticks.
  function node(tag, className, text) {
    const made = Object.assign(document.createElement(tag), { className });
    made.append(...text.split("`").map((piece, index) => (index % 2 ? node("code", "", piece) : piece)));
    return made;
  }

  async function press(button, go) {
    const { post, method = "POST", confirm: question, busy = "Working…", then, clone } = button.dataset;
    if (question && !confirm(question)) return;
    toast(busy, 0);
    const answer = await send(post, method);
    if (answer.errors) return toast(answer.errors.map(explained).join("\n"));
    toast(answer.checked ? [answer.ok ? "Verified." : "Damaged.", ...answer.problems].join("\n") : "");
    if (then) go(new URL(then, document.baseURI));
    if (clone) location.href = new URL(`./?${new URLSearchParams({ clone, model: answer.model })}`, document.baseURI);
  }

  function fieldsOf(form, without) {
    const filled = [...form.elements].filter(({ name, value }) => name && name !== without && value);
    return Object.fromEntries(filled.map((field) => [field.name, field.type === "checkbox" ? field.checked : field.value]));
  }

  function verdictNodes({ ok, problems, levels }, passed, failed) {
    const table = node("div", "levels", "");
    for (const { number, name, outcome, summary } of levels) {
      const result = node("span", "", outcome);
      result.dataset.outcome = outcome;
      table.append(node("b", "", `${number}. ${name}`), result, node("p", "", summary));
    }
    const heading = node("b", ok ? "good" : "bad", ok ? `✓ ${passed}` : `✕ ${failed}`);
    return [heading, ...problems.map((problem) => node("p", "notice error", problem)), table];
  }

  const OUTPUTS = {
    verdict: (answer, sent) => verdictNodes(answer, sent.to ? `The copy in ${sent.to} passed verification.` : "The folder passed verification.", "The folder is damaged."),
    exported: (answer) => {
      const places = [answer.name ? "kept below" : `written to ${answer.dir}`, answer.pushed_to && `pushed to ${answer.pushed_to}`];
      const passed = `Verified in ${answer.dtype}, and ${places.filter(Boolean).join(" and ")}.`;
      return verdictNodes(answer, passed, "The export failed verification, and was not kept.");
    },
  };

  async function submit(form, button) {
    const output = form.querySelector("output");
    const sent = fieldsOf(form, button.dataset.without);
    output.replaceChildren(node("p", "faint", form.dataset.busy));
    const answer = await send(button.getAttribute("formaction") ?? form.getAttribute("action"), "POST", sent);
    const refusals = answer.errors?.map((error) => node("p", "notice error", explained(error)));
    output.replaceChildren(...(refusals ?? OUTPUTS[form.dataset.show](answer, sent)));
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
      leaving.signal.aborted ? say("Stopped.") : say(NO_ANSWER.errors[0].message, true);
    } finally {
      stop.disabled = true;
    }
  }

  trainwright.actions = (element, refresh, go) => {
    element.addEventListener("click", async ({ target }) => {
      const button = target.closest("button[data-post]");
      if (!button) return;
      await press(button, go);
      refresh();
    });
    element.addEventListener("change", ({ target }) => target.matches("#playground input[type=file]") && showChosen(target.form));
    element.addEventListener("submit", async (event) => {
      const { target: form, submitter: button } = event;
      event.preventDefault();
      button.disabled = true;
      await (form.dataset.show === "answers" ? ask(form) : submit(form, button));
      button.disabled = false;
      refresh();
    });
  };
})();
