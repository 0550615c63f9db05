// The dialog that asks whether the labels of a class that is being removed are merged into another class or deleted.

import { getElement } from "./dom.js";
import { formatCount } from "./numbers.js";

/** @import { ClassInfo } from "./api.js" */

/**
 * @param {ClassInfo[]} classes
 * @param {number} classId The class to remove.
 * @param {{imageCount: number, isUsedInInput: boolean}} usage How many images have it in the studio's labels, and
 *   whether the input label files have it.
 * @returns {Promise<{mergeName: string} | {deleteLabels: true} | null>} Null if the user cancels.
 */
export function askHowToRemoveClass(classes, classId, { imageCount, isUsedInInput }) {
  const dialog = getElement("remove-class-dialog");
  const targetSelect = getElement("merge-target");
  const otherNames = classes.map(({ name }) => name).filter((_, otherId) => otherId !== classId);
  getElement("remove-class-title").textContent = `Remove “${classes[classId].name}”`;
  const sentences = [];
  if (imageCount > 0) sentences.push(`It is used in the labels of ${formatCount(imageCount, "image")}.`);
  if (isUsedInInput) sentences.push("Your label files have it. They stay unchanged, and runs apply your choice.");
  getElement("remove-class-usage").textContent = sentences.join(" ");
  targetSelect.replaceChildren(...otherNames.map((name) => new Option(name, name)));
  getElement("merge-choice").hidden = otherNames.length === 0;
  return new Promise((resolve) => {
    function choose(choice) {
      resolve(choice);
      dialog.close();
    }
    getElement("merge-class").onclick = () => choose({ mergeName: targetSelect.value });
    getElement("delete-class-labels").onclick = () => choose({ deleteLabels: true });
    dialog.onclose = () => resolve(null);
    dialog.showModal();
  });
}
