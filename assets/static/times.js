// Times in the browser's own zone, which is named. A page is changed before it is drawn, so a redraw undoes nothing.
(() => {
  const PARTS = { day: "numeric", month: "short", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23", timeZoneName: "short" };
  const IN_A_TITLE = /<time [^>]*datetime='([^']+)'>[^<]*<\/time>/g;
  let thisYear, otherYears;

  function clock(stamp) {
    const moment = new Date(stamp);
    if (moment.getFullYear() === new Date().getFullYear()) return (thisYear ??= new Intl.DateTimeFormat(undefined, PARTS)).format(moment);
    return (otherYears ??= new Intl.DateTimeFormat(undefined, { ...PARTS, year: "numeric" })).format(moment);
  }

  function inLocalTime(fragment) {
    for (const element of fragment.querySelectorAll("[title*='<time ']")) element.title = element.title.replace(IN_A_TITLE, (whole, stamp) => (Date.parse(stamp) ? clock(stamp) : whole));
    for (const time of fragment.querySelectorAll("time.clock")) time.textContent = clock(time.dateTime);
    for (const time of fragment.querySelectorAll("time.ago")) if (!time.parentElement?.title) time.title = clock(time.dateTime);
    for (const { content } of fragment.querySelectorAll("template")) inLocalTime(content);
    return fragment;
  }

  Object.assign(trainwright, { inLocalTime });
})();
