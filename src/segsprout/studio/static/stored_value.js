// A JSON value in localStorage, which survives a reload.

export class StoredValue {
  #key;
  #value;

  /**
   * @param {string} key
   * @param {any} defaultValue The value while none is stored.
   */
  constructor(key, defaultValue) {
    this.#key = key;
    this.#value = JSON.parse(localStorage.getItem(key)) ?? defaultValue;
  }

  get value() {
    return this.#value;
  }

  set value(value) {
    this.#value = value;
    try {
      localStorage.setItem(this.#key, JSON.stringify(value));
    } catch {
      // The storage is full. The value still holds until the page is reloaded.
    }
  }
}
