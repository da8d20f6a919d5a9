import {renderLinkButton} from './components.js';
import {h} from './dom.js';
import {formatNumber} from './format.js';
import {createTranslator} from './i18n.js';

const t = createTranslator({
  '{from}–{to} of {total}': '第 {from}–{to} 条，共 {total} 条', 'Previous': '上一页', 'Next': '下一页',
});

export const PAGE_SIZE = 50;

/**
 * Renders a card footer with links to the previous and next pages, based on the query parameter `offset`.
 * @param {PageContext} context
 * @param {number} total the number of items on all pages
 * @param {number} [maxOffset] the largest offset that the API accepts
 */
export function renderPagination(context, total, maxOffset = Infinity) {
  const offset = Number(context.query.offset ?? 0), nextOffset = offset + PAGE_SIZE;
  /** @param {string} label @param {number} targetOffset @param {boolean} isEnabled */
  const renderPageLink = (label, targetOffset, isEnabled) => isEnabled
    ? renderLinkButton(context.buildUrl({offset: targetOffset || ''}), label) : h('button', {disabled: true}, label);
  const [from, to] = [offset + 1, nextOffset].map(position => formatNumber(Math.min(position, total)));
  return total > 0 && h('footer', t('{from}–{to} of {total}', {from, to, total: formatNumber(total)}), h('div.row',
    renderPageLink(t('Previous'), Math.max(0, Math.min(offset, total) - PAGE_SIZE), offset > 0),
    renderPageLink(t('Next'), nextOffset, nextOffset < total && nextOffset <= maxOffset)));
}
