// The token. A tab keeps its own, and a new tab starts with the last one that was accepted.

const STORED_AS = `outlay token for ${location.pathname}`;
const otherTabs = new BroadcastChannel(STORED_AS);

let current = sessionStorage.getItem(STORED_AS) ?? localStorage.getItem(STORED_AS);
let accepted = false;

export const token = {
  get: () => current,
  set(value) {
    [current, accepted] = [value.trim(), false];
    sessionStorage.setItem(STORED_AS, current);
  },
  accept() {
    if (!accepted) localStorage.setItem(STORED_AS, current);
    sessionStorage.setItem(STORED_AS, current);
    accepted = true;
  },
  forget() {
    if (localStorage.getItem(STORED_AS) === current) localStorage.removeItem(STORED_AS);
    sessionStorage.removeItem(STORED_AS);
    current = null;
  },
  /** Makes the other tabs that have this token call their `onWithdrawal` handlers. */
  withdraw: () => otherTabs.postMessage(current),
  onWithdrawal(handler) {
    otherTabs.onmessage = ({ data }) => data === current && handler();
  },
};
