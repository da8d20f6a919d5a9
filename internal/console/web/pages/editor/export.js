import {fetchJson} from '../../lib/api.js';
import {showToast} from '../../lib/components.js';
import {h} from '../../lib/dom.js';
import {renderIcon} from '../../lib/icons.js';
import {t} from './translations.js';

/** @param {{text: string}} exported */
function downloadYaml({text}) {
  const href = URL.createObjectURL(new Blob([text], {type: 'application/yaml'}));
  h('a', {href, download: 'topology.yaml'}).click();
  URL.revokeObjectURL(href);
  if (text.includes('FROM_EACH_PROCESS_FILE')) showToast(t('Secrets are omitted. tallygate apply export restores them.'));
}

/** Renders a button that downloads `version` as topology.yaml. @param {number} version */
export const renderExportButton = version => h('button', {
  onclick: () => fetchJson('/versions/{version}/export', {version}).then(downloadYaml, error => showToast(error.message)),
}, renderIcon('download'), t('Export'));
