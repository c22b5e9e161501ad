// "New run from this". Only someone who is still waiting in its dialog is taken to the form: nobody can be typing or
// reading elsewhere while that is open. Anyone else finds the link on the job.
(() => {
  let dialog = null;
  let job = null;

  function open() {
    dialog = Object.assign(document.createElement("dialog"), { id: "onward", className: "tw", ariaLabel: "New run from this" });
    dialog.innerHTML = `<div class="stack"><h2>Preparing a new run</h2><p role="status">Starting.</p>
      <p class="faint">The form opens when the model is ready. If you stay here, the work goes on and its job gets the link.</p>
      <div class="actions"><button class="button">Stay here</button></div></div>`;
    dialog.querySelector("button").onclick = close;
    dialog.oncancel = close;
    (document.querySelector(".gradio-container") ?? document.body).append(dialog);
    dialog.showModal();
    return dialog;
  }

  function close() {
    dialog?.close();
    dialog?.remove();
    dialog = job = null;
  }

  function follow() {
    const entry = job && document.getElementById(`job-${job}`);
    if (!entry) return;
    if (["waiting", "running"].includes(entry.dataset.status)) {
      return void (dialog.querySelector("[role=status]").textContent = entry.querySelector(":scope > p").textContent);
    }
    const link = document.getElementById(`onward-${job}`);
    close();
    if (link) location.href = link.href;
    else entry.focus(); // It has a failure or a warning to read.
  }

  document.addEventListener("click", async ({ target }) => {
    const address = target.closest("button[data-onward]")?.dataset.onward;
    if (!address || dialog) return;
    const mine = open();
    const answer = await trainwright.send(address, "POST");
    if (dialog === mine && answer.refusals) close();
    if (dialog === mine) job = answer.id;
    if (answer.refusals) trainwright.toast(answer.refusals.join("\n"));
    follow();
    trainwright.refresh();
  });
  document.addEventListener("tw-drawn", follow);
  addEventListener("pagehide", close); // Back may bring the page back as it was.
})();
