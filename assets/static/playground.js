// What the playground's components cannot say for themselves: whether an answer is being written, and what to type.
(() => {
  // The status is kept with the chats, and says whether more of the answer was to come.
  const ifUnfinished = (status, interrupted, otherwise = { __type__: "update" }) => (/^<[^>]* data-unfinished/.test(status) ? interrupted : otherwise);

  // Gradio reports both as a failure.
  let wasStopped = false;
  const stoppedOrFailed = (stopped, failed, status, interrupted) => (wasStopped ? stopped : ifUnfinished(status, interrupted, failed));
  document.addEventListener("click", ({ target }) => (wasStopped ||= Boolean(target.closest("#asking #stop"))));

  // Passes an event's values on.
  function asking(isAsking, values) {
    if (isAsking) wasStopped = false;
    const place = document.getElementById("playground");
    const focused = document.activeElement;
    place.toggleAttribute("data-asking", isAsking);
    // A button that has just been hidden would leave the keyboard nowhere.
    if (focused.matches("#asking button") && !focused.checkVisibility()) place.querySelector("#prompt textarea").focus();
    return values;
  }

  function describe() {
    const [box, subject] = [document.querySelector("#prompt textarea"), document.getElementById("subject")];
    if (!box || !subject) return;
    const placeholder = `${subject.dataset.hint}. Shift+Enter adds a line`;
    if (box.placeholder !== placeholder) Object.assign(box, { placeholder, ariaLabel: "Prompt" });
    for (const chat of document.querySelectorAll("#chats [role=log]:not([tabindex])")) {
      Object.assign(chat, { tabIndex: 0, ariaLabel: chat.parentNode.querySelector("label").textContent.trim() });
    }
  }

  // Gradio may draw the box and the chats after the page.
  function playground(element) {
    new MutationObserver(describe).observe(element.closest("#playground"), { childList: true, subtree: true });
    document.addEventListener("tw-drawn", describe);
    describe();
  }

  // Send and Stop take each other's place, so the second click of a double click would undo the first.
  document.addEventListener("click", (event) => event.detail > 1 && event.target.closest("#asking button") && event.stopPropagation(), true);

  Object.assign(trainwright, { asking, ifUnfinished, playground, stoppedOrFailed });
})();
