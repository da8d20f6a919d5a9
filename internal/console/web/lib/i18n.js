// The English text is the translation key. A module's own Chinese table overrides COMMON_TRANSLATIONS.
import {COMMON_TRANSLATIONS} from './translations.js';

/** @type {'en' | 'zh'} */
export const language = localStorage.language ?? (navigator.language.startsWith('zh') ? 'zh' : 'en');

/** @type {<T>(english: T, chinese: T) => T} */
export const selectByLanguage = (english, chinese) => language === 'zh' ? chinese : english;

export function toggleLanguage() {
  localStorage.language = selectByLanguage('zh', 'en');
  location.reload();
}

/**
 * Returns a module's translation function `t`. It replaces `{name}` with `values.name`, and `{name|case|cases}` with
 * the singular or plural form for that value.
 * @param {Record<string, string>} chineseTranslations
 * @returns {(english: string, values?: Record<string, unknown>) => string}
 */
export function createTranslator(chineseTranslations) {
  const translations = new Map(Object.entries({...COMMON_TRANSLATIONS, ...chineseTranslations}));
  return (english, values) => {
    const text = selectByLanguage(english, translations.get(english) ?? english);
    return !values ? text : text.replace(/\{(\w+)(?:\|([^|}]*)\|([^}]*))?\}/g, (_, name, singular, plural) =>
      singular === undefined ? String(values[name]) : String(values[name]) === '1' ? singular : plural);
  };
}
