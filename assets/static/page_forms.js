// The forms of the live pages. Each sends one request to the HTTP API, and shows the answer as text.
(() => {
  const { send, request, node, explained, NO_ANSWER } = trainwright;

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

  // Whoever stays on the page is taken to the job's link when it appears. Anyone else finds it on the Jobs page.
  let awaited = null;
  document.addEventListener("tw-pressed", ({ detail: { follow, answer } }) => follow && (awaited = `${follow}-${answer.id}`));
  document.addEventListener("tw-drawn", () => {
    const link = awaited && document.getElementById(awaited);
    if (!link) return;
    awaited = null;
    location.href = link.href;
  });
  document.addEventListener("change", ({ target }) => target.matches("#playground input[type=file]") && showChosen(target.form));
  document.addEventListener("submit", async (event) => {
    const { target: form, submitter: button } = event;
    if (!form.closest(".live")) return;
    event.preventDefault();
    button.disabled = true;
    const isDone = await (form.dataset.show === "answers" ? ask(form) : submit(form, button));
    button.disabled = false;
    if (isDone) form.querySelector("[data-close]")?.click();
    trainwright.refresh();
  });
})();
