// The header's count of the jobs that are active, and of those that failed and that this browser has yet to show.
(() => {
  const SEEN = "trainwright failed jobs";
  const EVERY_MS = 2000;

  function show(badge, count, words) {
    if (badge) Object.assign(badge, { textContent: count || "", hidden: !count, title: `${count} ${words}` });
  }

  async function countJobs(header) {
    // A live page says for itself whether the console answers.
    const answer = await trainwright.fetchPage("live/header/jobs", { cache: "no-store" }, () => !document.querySelector(".live"));
    setTimeout(countJobs, document.hidden ? 5 * EVERY_MS : EVERY_MS, header);
    if (answer === null) return;
    const { active, failed } = JSON.parse(answer);
    const inView = document.hidden ? [] : [...document.querySelectorAll(":is(#jobs, #starting) [data-failed]")];
    const before = [...(JSON.parse(localStorage.getItem(SEEN)) ?? []), ...inView.map(({ dataset }) => dataset.failed)];
    const seen = failed.filter((failure) => before.includes(failure));
    localStorage.setItem(SEEN, JSON.stringify(seen));
    show(header.querySelector("#jobs-active"), active, "waiting or running");
    show(header.querySelector("#jobs-failed"), failed.length - seen.length, "newly failed");
  }

  Object.assign(trainwright, { countJobs });
})();
