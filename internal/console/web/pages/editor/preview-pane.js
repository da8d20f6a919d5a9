// The tabbed pane beside the form: the draft's YAML, a trial, a backtest and the review of its changes.
import {toError} from '../../lib/api.js';
import {renderBanner} from '../../lib/components.js';
import {h, replaceContent} from '../../lib/dom.js';
import {renderBacktest} from './backtest.js';
import {renderReview, renderVersionConflict} from './publish.js';
import {t} from './translations.js';
import {renderTrial} from './trial.js';
import {createYamlEditor} from './yaml-editor.js';

/**
 * @param {Draft} draft
 * @param {PageContext} context
 * @param {TrialTarget | undefined} trialTarget if undefined, there is no trial tab
 * @param {boolean} isReadOnly if true, there is only the YAML tab
 */
export function createPreviewPane(draft, context, trialTarget, isReadOnly) {
  const yamlEditor = createYamlEditor(draft, isReadOnly);
  const yamlPanel = h('div.yaml', yamlEditor.element), resultPanel = h('div.result', {hidden: true});
  /** @type {{name: string, label: string, render?: (signal: AbortSignal) => Child | Promise<Child>}[]} */
  const tabs = [{name: 'yaml', label: 'YAML'}];
  if (!isReadOnly) {
    if (trialTarget) tabs.push({name: 'trial', label: t('Try it'),
      render: signal => renderTrial(draft, trialTarget, signal)});
    tabs.push({name: 'backtest', label: t('Backtest'), render: signal => renderBacktest(draft, trialTarget?.rule, signal)},
      {name: 'review', label: t('Changes'), render: signal => renderReview(draft, signal)});
  }
  const tabButtons = tabs.map(({name, label}) => h('button.borderless', {name, onclick: () => selectTab(name)}, label));
  let controller = new AbortController(), renderedRevision = 0;

  /** @param {string} name */
  function showPanel(name) {
    for (const button of tabButtons) button.ariaPressed = String(button.name === name);
    yamlPanel.hidden = name !== 'yaml';
    resultPanel.hidden = name === 'yaml';
  }

  /** @param {string} requestedName an unknown name selects the YAML tab */
  async function selectTab(requestedName) {
    controller.abort();
    controller = new AbortController();
    const {signal} = controller;
    await draft.waitForCheck();
    if (signal.aborted) return;
    const {name, render} = tabs.find(tab => tab.name === requestedName) ?? tabs[0];
    renderedRevision = draft.revision;
    showPanel(name);
    if (!render) return;
    replaceContent(resultPanel, h('div.padded', h('progress', {'aria-label': t('Working')})));
    let content;
    try {
      if (draft.checkError) throw draft.checkError;
      content = draft.errors.length === 0 ? await render(AbortSignal.any([signal, context.signal])) : h('div.padded',
        renderBanner('error', h('strong', t('Fix the errors first.')), h('p', draft.errors[0].message)));
    } catch (error) {
      const {status, message} = toError(error);
      content = h('div.padded',
        status === 409 ? renderVersionConflict(draft, context, message) : renderBanner('error', message));
    }
    if (!signal.aborted) replaceContent(resultPanel, content);
  }

  // Scrolling has no effect until the panel has a size, which it gets when it is attached and each time it is unhidden.
  let wasVisible = false;
  new ResizeObserver(() => {
    const isVisible = yamlPanel.offsetHeight > 0;
    if (isVisible && !wasVisible) yamlEditor.scrollToEntry();
    wasVisible = isVisible;
  }).observe(yamlPanel);
  return {
    element: h('section.card.preview-pane', h('header', h('div.tabs', tabButtons)), yamlPanel, resultPanel),
    selectTab,
    /** Updates the YAML, and switches to it if the displayed result is for an earlier `draft.revision`. */
    update() {
      yamlEditor.update();
      if (yamlPanel.hidden && draft.revision !== renderedRevision) showPanel('yaml');
    },
  };
}
