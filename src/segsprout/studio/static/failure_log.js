// The edits that could not be applied. All tabs of a session show them until they are dismissed, also after a reload.
//
// Each failure has its own localStorage entry, so that two tabs that report one at the same time lose neither.

/** @typedef {{key: string, message: string}} EditFailure `key` identifies the image. */

export class FailureLog {
  /** @type {Map<string, EditFailure>} By storage key. The keys sort by time. */
  #failures = new Map();
  #storageKeyPrefix;
  #onChange;

  /**
   * @param {string} sessionId
   * @param {() => void} onChange
   */
  constructor(sessionId, onChange) {
    this.#storageKeyPrefix = `failure ${sessionId} `;
    this.#onChange = onChange;
    for (const storageKey of Object.keys(localStorage).sort()) this.#readEntry(storageKey);
    addEventListener("storage", ({ key }) => {
      this.#readEntry(key);
      onChange();
    });
  }

  /** @returns {EditFailure[]} Oldest first. */
  get failures() {
    return [...this.#failures.values()];
  }

  /** @param {EditFailure} failure */
  addFailure(failure) {
    const storageKey = `${this.#storageKeyPrefix}${Date.now()} ${crypto.randomUUID()}`;
    this.#failures.set(storageKey, failure);
    try {
      localStorage.setItem(storageKey, JSON.stringify(failure));
    } catch {
      // The storage is full. This tab still shows the failure.
    }
    this.#onChange();
  }

  dismissOldestFailure() {
    const [storageKey] = this.#failures.keys();
    this.#failures.delete(storageKey);
    localStorage.removeItem(storageKey);
    this.#onChange();
  }

  #readEntry(storageKey) {
    if (!storageKey?.startsWith(this.#storageKeyPrefix)) return;
    const failure = JSON.parse(localStorage.getItem(storageKey));
    if (failure) this.#failures.set(storageKey, failure);
    else this.#failures.delete(storageKey);
  }
}
