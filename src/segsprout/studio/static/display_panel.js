// The controls for the displayed bands and the contrast, and the legend of the uncertainty view.
// The server renders the pixels, so that images of more than 8 bits keep their precision: see display_settings.py.

import { getElement } from "./dom.js";
import { HEATMAP_STOPS } from "./overlays.js";
import { StoredValue } from "./stored_value.js";

/** `bands` are the 1-based indices for red, green and blue, with 0 for none. Null selects the first three. */
const DEFAULT_SETTINGS = { bands: null, low: 0, high: 100, isAuto: false };
const CHANNEL_SELECT_IDS = ["red-band", "green-band", "blue-band"];

export class DisplayPanel {
  /** @type {StoredValue} */
  #settings;
  #onChange;
  /** @type {number[]} The numbers that the open image's bands have in its file. */
  #bandNumbers = [];

  /**
   * @param {string} sessionId
   * @param {() => void} onChange Called when `query` may have changed.
   */
  constructor(sessionId, onChange) {
    this.#settings = new StoredValue(`display ${sessionId}`, DEFAULT_SETTINGS);
    this.#onChange = onChange;
    getElement("display").onclick = () => this.togglePanel();
    getElement("reset-display").onclick = () => this.#updateSettings(DEFAULT_SETTINGS);
    getElement("auto-contrast").onchange = (event) => this.#updateSettings({ isAuto: event.target.checked });
    getElement("black-point").oninput = ({ target: { valueAsNumber: low } }) => {
      this.#updateSettings({ low, high: Math.max(this.#settings.value.high, low + 1) });
    };
    getElement("white-point").oninput = ({ target: { valueAsNumber: high } }) => {
      this.#updateSettings({ high, low: Math.min(this.#settings.value.low, high - 1) });
    };
    for (const id of CHANNEL_SELECT_IDS) {
      getElement(id).onchange = () => {
        this.#updateSettings({ bands: CHANNEL_SELECT_IDS.map((selectId) => Number(getElement(selectId).value)) });
      };
    }
    getElement("gray-band").onchange = (event) => {
      const band = Number(event.target.value);
      this.#updateSettings({ bands: band ? [band, band, band] : null });
    };
    const colors = HEATMAP_STOPS.map(([red, green, blue]) => `rgb(${red} ${green} ${blue})`);
    getElement("uncertainty-scale").style.background = `linear-gradient(to right, ${colors.join()})`;
    this.#renderControls();
  }

  /** The query string for previews and thumbnails. It is empty for the default settings. */
  get query() {
    const { bands, low, high, isAuto } = this.#settings.value;
    const hasContrast = low !== DEFAULT_SETTINGS.low || high !== DEFAULT_SETTINGS.high;
    const parameters = [bands && `bands=${bands}`, hasContrast && `contrast=${low},${high}`, isAuto && "auto=1"];
    return parameters.filter(Boolean).join("&");
  }

  togglePanel() {
    const panel = getElement("display-panel");
    panel.hidden = !panel.hidden;
    getElement("display").ariaExpanded = String(!panel.hidden);
  }

  /** @param {number[]} bandNumbers Those of the open image. */
  setBandNumbers(bandNumbers) {
    if (String(bandNumbers) === String(this.#bandNumbers)) return;
    this.#bandNumbers = bandNumbers;
    const createOptions = (textForZero) => [
      new Option(textForZero, "0"),
      ...bandNumbers.map((number, index) => new Option(`Band ${number}`, String(index + 1))),
    ];
    for (const id of CHANNEL_SELECT_IDS) getElement(id).replaceChildren(...createOptions("None"));
    getElement("gray-band").replaceChildren(...createOptions("In colour"));
    this.#renderControls();
  }

  #updateSettings(changes) {
    this.#settings.value = { ...this.#settings.value, ...changes };
    this.#renderControls();
    this.#onChange();
  }

  #renderControls() {
    const { low, high, isAuto } = this.#settings.value;
    const bands = this.#settings.value.bands ?? [1, 2, 3].map((band) => (band <= this.#bandNumbers.length ? band : 0));
    const isGray = bands[0] > 0 && bands.every((band) => band === bands[0]);
    getElement("band-choice").hidden = this.#bandNumbers.length < 2;
    getElement("gray-band").value = isGray ? bands[0] : 0;
    for (const [channel, id] of CHANNEL_SELECT_IDS.entries()) getElement(id).value = bands[channel];
    getElement("black-point").value = low;
    getElement("white-point").value = high;
    getElement("auto-contrast").checked = isAuto;
    getElement("display").classList.toggle("modified", this.query !== "");
  }
}
