// The forms that act on a run.

import { post } from "./api.js";
import { h } from "./dom.js";
import { dollars } from "./format.js";
import { field, form, typedIn } from "./forms.js";
import { followUpCard } from "./new-run.js";
import { Outbox } from "./outbox.js";
import { resumeForm } from "./resume.js";
import { pill } from "./status.js";

const UNFINISHED = ["running", "queued", "waiting", "decided", "parked", "interrupted"];
const RESUMABLE = ["partial", "cancelled", "failed", "decided", "parked", "interrupted"];

export class Controls {
  /** The run, or the worker, whose cancelling awaits a second press. */
  #doomed;
  /** News that a form would have taken with it as it went. */
  #refusal;

  constructor(id, run, files, page) {
    Object.assign(this, { id, run, files, page });
    this.followUp = followUpCard(id);
    this.outbox = new Outbox(id, run);
  }

  get tenant() {
    return this.page.tenant();
  }

  get canResume() {
    const { standing, outside, ending } = this.run;
    return RESUMABLE.includes(standing) && !outside && ending?.stop_reason !== "refusal";
  }

  forHeading() {
    return UNFINISHED.includes(this.run.standing) && this.#cancelForm(this.run, "Cancel run", {});
  }

  forWorker(worker) {
    const cancellable = this.run.view.status === "running" && !this.run.outside;
    return cancellable && this.#cancelForm(worker, "Cancel this worker", { worker: worker.id });
  }

  forQuestion(question) {
    const path = `approvals/${encodeURIComponent(question.id)}`;
    const late = "Your answer did not count: that request was already decided, or had expired.";
    return decisionForm(question, (decision) => this.#post(path, decision, late));
  }

  forAnswer() {
    const { standing, outside } = this.run;
    const unsent = standing === "completed" && typedIn(`steer ${this.id}`, "text");
    return [
      this.files.draw(),
      unsent && h("p.card.prose", `The run was complete before you sent this: ${unsent}`),
      !UNFINISHED.includes(standing) && !outside && this.followUp,
    ];
  }

  forNotices() {
    const { view } = this.run;
    if (view.status !== "running") this.#doomed = null;
    // Beside a new request, it would seem to be about that.
    if (view.questions.some(({ id }) => !this.#refusal?.asked.includes(id))) this.#refusal = null;
    const onclick = () => this.#refuse(null);
    const dismiss = h("button.quiet", { onclick }, "Dismiss");
    return this.#refusal && h("p.refusal.error", { role: "alert" }, this.#refusal.text, dismiss);
  }

  forRun() {
    const { run, canResume } = this;
    if (run.outside || !(canResume || UNFINISHED.includes(run.standing))) return null;
    const instruction = h("input", { name: "text", required: true, autocomplete: "off" });
    const pending = [...run.instructions.filter((each) => !each.heard), ...this.outbox.all];
    const line = ({ text }) => h("li", pill("pending", "warn"), h("span.prose", text));
    return h(
      "section.card.controls",
      { "aria-label": "Controls" },
      form(
        "steer",
        { draft: `steer ${this.id}`, about: run.standing },
        ({ text }) => this.#steer(text),
        field("Instruction for the workers", instruction),
        h("button", "Steer"),
      ),
      canResume && resumeForm(run, this.tenant, (body, element) => this.#resume(body, element)),
      h("ul.pending", { "aria-live": "polite" }, pending.map(line)),
    );
  }

  async #steer(text) {
    const number = this.outbox.nextNumber;
    const late = `Your instruction was not sent, as the run was complete before it came: ${text}`;
    if (await this.#tell("steer", { text }, late)) this.outbox.add(text, number);
    this.page.redraw();
  }

  /** The instruction goes first, or the run could end without it. */
  async #resume(body, element) {
    const steering = element.parentNode.querySelector("form.steer");
    const text = steering.elements.text.value;
    if (text.trim()) await this.#steer(text);
    steering.reset();
    await this.#tell("resume", body);
  }

  #cancelForm(subject, label, body) {
    const asked = this.#doomed === subject;
    const send = async (_, choice) => {
      const warn = !asked && this.run.view.status === "running";
      this.#doomed = warn ? subject : null;
      this.page.redraw();
      if (!warn && choice !== "keep") await this.#tell("cancel", body);
    };
    return form(
      "cancel",
      { about: this.run.standing },
      send,
      asked && h("p.doubt", { role: "alert" }, costOfCancelling(subject)),
      h("button", { onclick: ignoreSecondClick }, asked ? "Cancel anyway" : label),
      asked && h("button", { value: "keep", onclick: ignoreSecondClick }, "Keep running"),
    );
  }

  #tell(verb, body, late) {
    return this.#post(`runs/${encodeURIComponent(this.id)}/${verb}`, body, late);
  }

  /** `late` is what to say if the run has moved on. Returns whether the request was taken. */
  async #post(path, body, late) {
    const asked = this.run.view.questions.map(({ id }) => id);
    this.#refuse(null);
    try {
      return Boolean(await post(path, body));
    } catch (error) {
      if (!late || error.status !== 409) throw error;
      this.#refuse({ text: late, asked });
      return false;
    } finally {
      this.page.refresh();
    }
  }

  #refuse(refusal) {
    this.#refusal = refusal;
    this.page.redraw();
  }
}

function costOfCancelling({ held }) {
  const charge = "A call that is cut off is charged the most that it could cost, as unconfirmed";
  return `${charge}. ${held ? `That is up to ${dollars(held)} now.` : "None is under way just now."}`;
}

/** The second half of a double click could land on the next question, unread. */
function ignoreSecondClick(event) {
  if (event.detail > 1) event.preventDefault();
}

function decisionForm({ id, each_time }, decide) {
  const onclick = ignoreSecondClick;
  // Enter in the field would press the first button, which is no way to approve anything.
  const onkeydown = (event) => void (event.key === "Enter" && event.preventDefault());
  const title = "For the rest of this run, allow this tool, or for the shell, this very command.";
  return form(
    "decision",
    { draft: `decision ${id}` },
    ({ reason }, choice) => {
      const always = choice === "always";
      return decide({ approved: always || choice === "approve", reason, always });
    },
    field("Reason, for the model (optional)", h("input", { name: "reason", onkeydown })),
    h("button.primary", { value: "approve", onclick }, "Approve"),
    h("button", { value: "deny", onclick }, "Deny"),
    !each_time && h("button", { value: "always", title, onclick }, "Always approve"),
  );
}
