// Instructions that the service has taken, but that the run has yet to record: one that isn't
// running reads them only when it carries on. They are kept across a reload.

export class Outbox {
  constructor(id, run) {
    Object.assign(this, { run, storedAs: `outlay instructions for ${id}` });
  }

  /** Each has the number that it will have among the run's instructions. */
  get all() {
    const stored = JSON.parse(sessionStorage.getItem(this.storedAs) ?? "[]");
    return stored.filter(({ number }) => number > this.run.instructions.length);
  }

  get nextNumber() {
    return this.run.instructions.length + this.all.length + 1;
  }

  add(text, number) {
    sessionStorage.setItem(this.storedAs, JSON.stringify([...this.all, { text, number }]));
  }
}
