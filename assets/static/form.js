// The New run form at work: its edits, uploads and checks, and Start.
// An answer is shown only while the form holds what it is about, and nothing starts while the form is about to change.
(() => {
  const { draft, fields } = trainwright;
  const [PAUSE_MS, POLL_MS, RETRY_MS, MOST_UNDOS] = [350, 400, 1000, 10];
  const byId = (id) => document.getElementById(id);
  const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
  const JSON_POST = { method: "POST", headers: { "Content-Type": "application/json" } };
  const UNANSWERED = `<p class="notice error">The console did not answer, but may have started the run. Once it is back, look under <a href="runs">Runs</a> before you press Start again.</p>`;

  let description;
  let jobKey;
  let form = null; // As `Form` in edits.py, with the values that the controls were last seen to hold.
  let opening; // Where the form came from, and the secrets that it came without.
  let notices = []; // Of the edits that can be undone, the latest last.
  let offered = null; // The form that was last edited, if this is another.
  let row = 1;
  let checked = null; // The values and the row of the verdict.
  let started = null; // The values of the last Start.
  let rehearsal = null; // The values and the ticket of the last dry run.
  let startLabel = "Start"; // By the verdict.
  let hasLeft = false; // For a sweep's page, while its job was at work.
  let isStarting = false;
  let isRehearsing = false;
  let isAway = false; // The console.
  let isTyping = false; // From a key press until the controls are next read.
  let unfinished = null; // A list or a table's cell, which takes what is typed into it only when it is left.
  let editsPending = 0;
  const uploads = new Map(); // What each zone is taking.
  const panels = {};

  const holds = (values) => Boolean(form && values) && !draft.differing(values, form.values).length;
  const isBusy = () => !form || editsPending > 0 || uploads.size > 0;
  // The list of rewards keeps the focus when it takes what was typed, and empties its input.
  const isUnfinished = () => unfinished === document.activeElement && !(unfinished.closest("[id='field-grpo.rewards']") && !unfinished.value);

  // Waits for a console that is away. `body` is asked for anew at each try.
  async function ask(route, body) {
    for (; ; await pause(RETRY_MS)) {
      const sent = await body();
      const answer = await trainwright.fetchPage(`live/form/${route}`, { ...JSON_POST, body: JSON.stringify(sent) });
      isAway = answer === null;
      show();
      if (answer !== null) return [JSON.parse(answer), sent];
    }
  }

  // Drawing

  const drawn = new WeakMap();
  function show() {
    const answer = byId("answer");
    if (!answer) return;
    panels.notice = notices.at(-1)?.html ?? "";
    for (const [id, html] of Object.entries(panels)) {
      const place = byId(id);
      if (!place || drawn.get(place) === html) continue;
      drawn.set(place, html);
      trainwright.redraw(place, html);
    }
    const isStale = isBusy() || isTyping || isUnfinished() || !holds(checked?.values);
    const states = {
      stale: isStale,
      "stale-row": checked?.row !== row,
      rehearsed: !isBusy() && holds(rehearsal?.values) && byId("rehearsal")?.dataset.ticket === rehearsal.ticket,
      edited: Boolean(started) && !holds(started),
    };
    for (const [name, isOn] of Object.entries(states)) answer.classList.toggle(name, isOn);
    const [upload] = uploads.values();
    const doing = upload ? `Uploading ${upload.name}…` : isAway ? "Waiting for the console…" : "Checking…";
    const heading = document.querySelector("#checking h2");
    if (heading && heading.textContent !== doing) heading.textContent = doing;
    const label = isStale ? "Start" : startLabel;
    if (byId("start") && byId("start").textContent !== label) byId("start").textContent = label;
    for (const [id, isOff] of Object.entries({ start: isStarting, rehearse: isRehearsing })) if (byId(id)) byId(id).disabled = isOff || isBusy();
    if (!form) return;
    byId("draft")?.setAttribute("data-source", opening.source);
    const shown = { kept: opening.source === "kept", reset: opening.source !== "sample" || !holds(opening.values), restore: offered };
    for (const name of lacking()) shown[`withheld ${name}`] = true;
    for (const part of document.querySelectorAll("#draft [data-when]")) part.hidden = !shown[part.dataset.when];
    fields.decorate(form.values);
  }

  const lacking = () => opening.withheld.filter((name) => !form.values[name]);

  // Edits, which happen one at a time

  let line = Promise.resolve();
  const inTurn = (work) => (line = line.then(work).catch(reportError));

  function edit(work) {
    editsPending++;
    show();
    return inTurn(async () => {
      try {
        await look();
        await work();
        await look();
      } finally {
        editsPending--;
        show();
      }
    });
  }

  let applying = {};
  // Reads the controls, and does what follows from their values.
  async function look() {
    if (!form) return;
    const values = await draft.read();
    isTyping = false;
    if (!holds(values)) {
      spare(draft.differing(values, form.values));
      form = { ...form, values };
      kept();
    }
    if (draft.differing({ ...values, ...form.settled }, values).length) {
      editsPending++;
      show();
      await change({}).finally(() => editsPending--);
      return look();
    }
    const was = applying;
    applying = Object.fromEntries(Object.keys(values).map((name) => [name, draft.applies(name, values)]));
    await draft.write(Object.fromEntries(Object.entries(applying).filter(([name, visible]) => visible !== was[name]).map(([name, visible]) => [name, { visible }])));
    show();
    describe();
  }

  function kept(storages = [sessionStorage, localStorage]) {
    draft.save(storages, form, notices, lacking());
    // What refused a Start is shown in place of the check until the form is edited.
    if (!isStarting && storages.length > 1) forgetStart();
    if (isStarting) noteEdited();
    checkSoon();
  }

  // Whatever has been typed since `from` stays.
  async function put(next, from) {
    const values = await draft.read();
    const names = draft.differing(next.values, from).filter((name) => draft.same(values[name], from[name]));
    await draft.write(Object.fromEntries(names.map((name) => [name, { value: next.values[name] }])));
    form = { ...next, values: { ...values, ...Object.fromEntries(names.map((name) => [name, next.values[name]])) } };
  }

  async function change(asked) {
    const [answer, { form: before }] = await ask("edit", async () => {
      // While the console is away, what is typed is still kept.
      if (isAway) {
        form = { ...form, values: await draft.read() };
        draft.save([sessionStorage, localStorage], form, notices, lacking());
      }
      return { form, ...asked };
    });
    await put(answer.form, before.values);
    const names = draft.differing(before.values, answer.form.values);
    if (!answer.notice?.can_undo) spare(names);
    if (answer.notice) {
      const values = Object.fromEntries(names.map((name) => [name, before.values[name]]));
      const undo = answer.notice.can_undo && { ...before, values: { ...values, ...before.settled } };
      notify(answer.notice.html, undo);
    }
    if (!draft.same(before.files, form.files)) fields.unfold("group-import");
    kept();
  }

  // Undo leaves alone what has been typed, uploaded or fixed since.
  function spare(names) {
    for (const name of names) for (const { undo } of notices) if (undo && !(name in undo.settled)) delete undo.values[name];
  }

  function notify(html, undo) {
    notices = [...notices.filter((each) => each.undo), { html, undo }].slice(-MOST_UNDOS);
  }

  async function undo() {
    const before = notices.pop()?.undo;
    if (!before) return;
    await put({ ...before, values: { ...form.values, ...before.values } }, form.values);
    kept();
  }

  let isLookDue = false;
  function changed() {
    if (isAway && editsPending) return; // The edit that waits reads the controls itself.
    if (isLookDue) return;
    isLookDue = true;
    inTurn(() => {
      isLookDue = false;
      return look();
    });
  }

  function typed() {
    isTyping = true;
    show();
    setTimeout(changed); // Gradio may have no change to tell of, as when a letter replaces itself.
  }

  // Opening

  async function reopen(stored, link = {}) {
    const [answer] = await ask("open", () => ({ kept: stored, link }));
    const isFirst = !form;
    const blank = Object.fromEntries(Object.entries(description.fields).map(([name, field]) => [name, field.blank]));
    const isKept = answer.source === "kept";
    // A link that fills the form wins once. Coming back to its address finds what was typed since.
    history.replaceState({ linkFollowed: true }, "", isFirst ? location.href : location.pathname);
    draft.trust(answer.form.values);
    opening = { source: answer.source, values: answer.form.values, withheld: isKept && Array.isArray(stored.withheld) ? stored.withheld : [] };
    notices = (isKept && isFirst && stored.notices) || [];
    if (answer.notice) notify(answer.notice.html);
    const latest = draft.load(localStorage);
    offered = !isKept && latest?.values && draft.differing(latest.values, answer.form.values).length ? latest : null;
    await put(answer.form, form?.values ?? blank);
    if (!isFirst || answer.source !== "sample" || !holds(answer.form.values)) kept([sessionStorage]);
    checkSoon();
    if (isStarting) return;
    const job = sessionStorage.getItem(jobKey);
    const isAnother = answer.source === "link" || !isFirst;
    job && !isAnother ? follow(job, false) : forgetStart();
    // The next Start takes a failed one off the list only if it is that one's form.
    if (isAnother) sessionStorage.setItem(`${jobKey} failed`, link.job ?? "");
  }

  function open(described) {
    description = described;
    jobKey = `${draft.describe(described)} job`;
    fields.watch(described.fields);
    listen();
    const link = history.state?.linkFollowed ? {} : Object.fromEntries(new URLSearchParams(location.search));
    edit(() => reopen(draft.load(sessionStorage) ?? draft.load(localStorage), link));
  }

  // Checks

  // Runs `work` one at a time, and once more if it was asked for meanwhile.
  function latestOnly(work) {
    let [isRunning, isDue] = [false, false];
    return async () => {
      isDue = true;
      if (isRunning) return;
      isRunning = true;
      try {
        while (isDue) {
          isDue = false;
          await work();
        }
      } finally {
        isRunning = false;
      }
    };
  }

  let choices = {};
  let round = 0; // Of "Check again", whose answer must be from after the click.
  const check = latestOnly(async () => {
    const [answer, sent] = await ask("check", () => ({ values: form.values, row, round }));
    if (!holds(sent.values) || sent.round !== round) return checkSoon();
    Object.assign(panels, answer.panels);
    const changes = Object.entries(answer.choices).filter(([name, offers]) => !draft.same(offers, choices[name]));
    ({ choices } = answer);
    await draft.write(Object.fromEntries(changes.map(([name, offers]) => [name, { choices: offers }])));
    if (sent.round === round) [checked, startLabel] = [sent, answer.start];
    show();
  });

  let checkTimer;
  function checkSoon() {
    clearTimeout(checkTimer);
    checkTimer = setTimeout(check, checked ? PAUSE_MS : 0);
  }

  function again() {
    if (!form) return;
    [checked, rehearsal] = [null, null];
    round++;
    if (!isStarting) forgetStart();
    show();
    check();
  }

  let described = null;
  let table = null; // As it was last shown or typed in.
  let tabulated = null; // What typing in it made of `data.train`.
  const describe = latestOnly(async () => {
    const subject = () => [form.values["data.train"], form.files];
    if (draft.same(described, subject())) return;
    const [answer, sent] = await ask("describe", () => ((described = subject()), form));
    panels.imported = answer.imported;
    show();
    // A table that already says the same is left alone, since somebody may be typing in it.
    const isCurrent = sent.values["data.train"] === tabulated && !table.at(-1)?.some(Boolean) && table.length;
    if (isCurrent || !draft.same(described, subject())) return;
    [table, tabulated] = [answer.table, null];
    await draft.write({ table: { value: { data: table, headers: description.headers, metadata: null } } });
  });

  function tableEdited({ data }) {
    if (draft.same(data, table)) return;
    table = data;
    edit(async () => {
      await change({ table: data });
      tabulated = form.values["data.train"];
    });
  }

  // Uploads

  let zoneOwedFocus = null; // Gradio draws its button anew, perhaps more than once.

  function uploadBegins({ target, dataTransfer }) {
    const [zone, files] = [target.closest?.(".upload-container")?.closest("#upload, #foreign"), (dataTransfer ?? target).files];
    if (!zone || !files?.length) return;
    uploads.set(zone.id, { name: files.length > 1 ? `${files.length} files` : files[0].name });
    zoneOwedFocus = zone.contains(document.activeElement) ? zone.id : null;
    show();
  }

  // Gradio has no event for an upload that fails: the zone's button, which gave way to its progress, just comes back.
  // One that arrives gives way to a list of files, which has such a button too.
  function watchUploads() {
    for (const [id, upload] of uploads) {
      if (byId(id).querySelector(".file-preview")) continue;
      if (!byId(id).querySelector(".upload-container")) upload.isUnderWay = true;
      else if (upload.isUnderWay) received(id, "");
    }
    if (document.activeElement === document.body) byId(zoneOwedFocus)?.querySelector(".upload-container")?.focus();
  }

  function received(id, answer) {
    const upload = uploads.get(id);
    uploads.delete(id);
    const dropped = answer ? JSON.parse(answer) : { fault: `The upload of ${upload?.name ?? "the file"} broke off. Drop it again.` };
    edit(async () => {
      await change({ dropped });
      checked = null; // The file may have come under the name that it had.
    });
    return [null, ""];
  }

  // Start and Dry run

  // Null if the form is about to become another than the one that was on the screen at the click.
  async function shownValues() {
    if (isBusy()) return null;
    const values = await draft.read();
    await inTurn(look);
    return !isBusy() && holds({ ...values, preset: form.values.preset }) ? form.values : null;
  }

  async function rehearse() {
    const values = await shownValues();
    if (!values || isRehearsing) return;
    [rehearsal, isRehearsing] = [{ values, ticket: String(Date.now()) }, true];
    draft.send("submit", rehearsal);
    show();
  }

  function showStart(html) {
    panels.starting = html;
    show();
    return byId("starting")?.firstElementChild?.dataset ?? {};
  }

  // A reload forgets what was started, and must not take the form as it is now for that.
  const noteEdited = () => sessionStorage.setItem(`${jobKey} edited`, holds(started) ? "" : "true");

  function forgetStart() {
    started = null;
    showStart("");
    sessionStorage.removeItem(jobKey);
  }

  function setStarting(now) {
    isStarting = now;
    show();
  }

  // The job goes on without this page, so a console that does not answer is only waited for.
  async function follow(job, hasSeenItWork) {
    started ??= sessionStorage.getItem(`${jobKey} edited`) ? {} : form.values;
    for (; ; await pause(POLL_MS)) {
      const html = await trainwright.fetchPage(`live/form/start?${new URLSearchParams({ job })}`);
      if (html === null) continue;
      const { active, run, failed } = showStart(html);
      if (active) {
        setStarting((hasSeenItWork = true));
        continue;
      }
      failed && holds(started) ? sessionStorage.setItem(`${jobKey} failed`, job) : sessionStorage.removeItem(jobKey);
      // Somebody who has gone on to the next run's form is left in it.
      if (run && hasSeenItWork && holds(started) && !isBusy()) location.href = new URL(`run?${new URLSearchParams({ id: run })}`, document.baseURI);
      else setStarting(false);
      return;
    }
  }

  async function start() {
    if (isStarting) return;
    setStarting(true);
    const values = await shownValues();
    if (!values) return setStarting(false);
    started = values;
    noteEdited();
    const body = JSON.stringify({ values, replaces: sessionStorage.getItem(`${jobKey} failed`) });
    const html = await trainwright.fetchPage("live/form/start", { ...JSON_POST, body });
    const { job } = showStart(html ?? UNANSWERED);
    if (!job) return setStarting(false);
    sessionStorage.setItem(jobKey, job);
    // A sweep's own page follows its check.
    const sweep = document.querySelector("#starting [data-sweep]");
    hasLeft = Boolean(sweep) && holds(started) && !isBusy();
    if (hasLeft) location.href = sweep.href;
    else follow(job, true);
  }

  // A button that goes with its click hands the focus on.
  function thenFocus(done, selector) {
    done.then(() => {
      const focused = document.activeElement;
      const isLost = focused === document.body || getComputedStyle(focused).visibility === "hidden" || !focused.offsetParent;
      if (isLost) document.querySelector(selector)?.focus({ preventScroll: true });
    });
  }

  function dismiss() {
    notices = [];
    kept([sessionStorage]);
    show();
  }

  function clicked({ target, detail }) {
    const { fix, remove, when } = target.dataset;
    if (detail > 1) return; // The second click of a double click would land on whatever has taken the first one's place.
    if (fix) thenFocus(edit(() => change({ fix: JSON.parse(fix) })), "#again");
    else if (remove) thenFocus(edit(() => change({ remove })), "#foreign .upload-container");
    else if ("undo" in target.dataset) thenFocus(edit(undo), "#notice button, #new-run .label-wrap");
    else if ("dismiss" in target.dataset) thenFocus(inTurn(dismiss), "#new-run .label-wrap");
    else if (when === "reset" || when === "restore") thenFocus(edit(() => reopen(when === "restore" ? offered : null)), "#draft button:not([hidden])");
    else if (target.matches("#starting [data-post]")) trainwright.press(target);
  }

  function listen() {
    const root = byId("new-run") ?? document.body;
    root.addEventListener("click", clicked);
    for (const kind of ["change", "drop"]) root.addEventListener(kind, uploadBegins, true);
    for (const kind of ["keydown", "pointerdown"]) addEventListener(kind, () => (zoneOwedFocus = null), true);
    // Gradio tells of a change a moment later, and the verdict must not outlast the key press.
    root.addEventListener("input", ({ target }) => {
      if (!target.closest("[id^=field-], #sources")) return;
      unfinished = target.matches("[role=combobox]:not(#field-also *), #sources *") ? target : null;
      typed();
    });
    root.addEventListener("focusout", () => {
      if (!unfinished) return;
      unfinished = null;
      typed();
    });
    // A folded group draws its fields only when it is opened.
    new MutationObserver(() => (watchUploads(), show())).observe(root, { childList: true, subtree: true });
    // A file may have been edited in another window.
    addEventListener("focus", () => form && check());
    addEventListener("beforeunload", (event) => uploads.size && event.preventDefault());
    // Back may bring the page as it was on leaving for the run.
    addEventListener("pageshow", ({ persisted }) => {
      if (!persisted || !form) return;
      const job = sessionStorage.getItem(jobKey);
      if (!job) setStarting(false);
      else if (hasLeft) follow(job, false);
      hasLeft = false;
      check();
    });
  }

  trainwright.form = {
    open, changed, received, again, rehearse, start, tableEdited,
    rates() {
      if (!isBusy()) edit(() => change({ rates: true }));
    },
    rehearsed() {
      isRehearsing = false;
      show();
    },
    showRow(number) {
      row = number;
      show();
      if (form) checkSoon();
    },
  };
})();
