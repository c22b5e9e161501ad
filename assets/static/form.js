// The New run form: when to ask for a check, showing its errors under their fields, and following a Start.
(() => {
  const POLL_MS = 400;
  let check;
  let checkTimer = null;
  let names = null;
  let jobKey;
  let isStarting = false;

  const answer = () => document.getElementById("answer");

  // The answer is dimmed from a change until the check that follows it.
  function changed(inConfig) {
    answer()?.classList.add("stale");
    if (inConfig) answer()?.classList.remove("rehearsed");
    clearTimeout(checkTimer);
    checkTimer = setTimeout(() => {
      checkTimer = null;
      check && names ? check() : changed();
    }, 350);
  }

  // What refused a Start is shown in place of the check until the config is edited.
  function edited(values) {
    if (trainwright.keep(values) && !isStarting) forgetStart();
    changed(true);
  }

  function checked() {
    if (checkTimer === null) answer().classList.remove("stale");
  }

  // A dry run's figures are shown until the config in the form changes.
  function rehearsing() {
    answer().classList.add("rehearsed");
  }

  function showStart(html) {
    const place = document.getElementById("starting");
    if (place) trainwright.redraw(place, html);
    return place?.firstElementChild?.dataset ?? {};
  }

  function forgetStart() {
    showStart("");
    sessionStorage.removeItem(jobKey);
  }

  function setStarting(now) {
    isStarting = now;
    document.getElementById("start").disabled = now;
  }

  // The job goes on without this page, so a console that does not answer is only waited for.
  async function follow(job, hasSeenItWork) {
    for (; ; await new Promise((resolve) => setTimeout(resolve, POLL_MS))) {
      const html = await trainwright.fetchPage(`live/form/start?${new URLSearchParams({ job })}`);
      if (html === null) continue;
      const { active, run, failed } = showStart(html);
      if (active) {
        setStarting((hasSeenItWork = true));
        continue;
      }
      failed ? sessionStorage.setItem(`${jobKey} failed`, job) : sessionStorage.removeItem(jobKey);
      if (run && hasSeenItWork) location.href = new URL(`run?${new URLSearchParams({ id: run })}`, document.baseURI);
      else setStarting(false);
      return;
    }
  }

  async function start(values) {
    if (isStarting || !names) return;
    setStarting(true);
    trainwright.keep(values);
    const named = Object.fromEntries(names.map((name, index) => [name, values[index]]));
    const body = JSON.stringify({ values: named, replaces: sessionStorage.getItem(`${jobKey} failed`) });
    const html = await trainwright.fetchPage("live/form/start", { method: "POST", body, headers: { "Content-Type": "application/json" } });
    const { job } = showStart(html ?? `<p class="notice error">The console did not answer. Press Start again once it is back.</p>`);
    if (!job) return setStarting(false);
    sessionStorage.setItem(jobKey, job);
    follow(job, true);
  }

  function formOpened(key, controls, isAnother) {
    [names, jobKey] = [controls, `${key} job`];
    changed(true);
    if (isStarting) return;
    const job = sessionStorage.getItem(jobKey);
    job && !isAnother ? follow(job, false) : forgetStart();
    // The next Start takes a failed one off the list only if it is that one's form.
    if (isAnother) sessionStorage.setItem(`${jobKey} failed`, new URLSearchParams(location.search).get("job") ?? "");
  }

  function form(element, trigger) {
    check = () => trigger("submit");
    // Back may bring the page as it was on leaving for the run.
    addEventListener("pageshow", ({ persisted }) => persisted && !sessionStorage.getItem(jobKey) && setStarting(false));
    document.addEventListener("click", ({ target }) => {
      if (target.dataset.fix) trigger("apply", { overrides: JSON.parse(target.dataset.fix) });
      if (target.matches("#starting [data-post]")) trainwright.press(target);
    });
    function mirror() {
      // The browser's own suggestions, which unlike Gradio's never replace what was typed.
      document.querySelector('[id="field-model.name"] input')?.setAttribute("list", "models");
      // Each error shows under its field too. As an attribute, it cannot become markup.
      const errors = [...document.querySelectorAll("#answer [data-kind=error]")];
      for (const field of document.querySelectorAll("[id^=field-]")) {
        const error = errors.find(({ dataset }) => `field-${dataset.key}` === field.id);
        if (error) field.dataset.error = error.querySelector("span").textContent;
        else delete field.dataset.error;
      }
    }
    // The whole page is watched, since a folded group draws its fields only when it is opened.
    new MutationObserver(mirror).observe(document.body, { childList: true, subtree: true, characterData: true });
  }

  Object.assign(trainwright, { form, formOpened, changed, edited, checked, rehearsing, start });
})();
