// The header's count of the jobs that are active, and of those that failed and that this browser has yet to show.
(() => {
  const SEEN = "trainwright failed jobs";
  const EVERY_MS = 2000;

  function show(badge, count, words) {
    if (badge) Object.assign(badge, { textContent: count || "", hidden: !count, title: `${count} ${words}` });
  }

  async function countJobs(header) {
    try {
      const { active, failed } = await (await fetch("live/header/jobs", { cache: "no-store" })).json();
      const inView = document.hidden ? [] : [...document.querySelectorAll(":is(#jobs, #starting) [data-failed]")];
      const before = [...(JSON.parse(localStorage.getItem(SEEN)) ?? []), ...inView.map(({ dataset }) => dataset.failed)];
      const seen = failed.filter((failure) => before.includes(failure));
      localStorage.setItem(SEEN, JSON.stringify(seen));
      show(header.querySelector("#jobs-active"), active, "waiting or running");
      show(header.querySelector("#jobs-failed"), failed.length - seen.length, "newly failed");
    } catch {} // The page says that the console is away.
    setTimeout(countJobs, document.hidden ? 5 * EVERY_MS : EVERY_MS, header);
  }

  Object.assign(trainwright, { countJobs });
})();
