// The route table. A page module's default export takes a PageContext and returns the page's content.
// The router renders any error that it throws.

/** @type {Route[]} */
export const routes = [
  {path: '/', title: ['Overview', '总览'], icon: 'overview', stylesheet: 'graph.css',
    loadModule: () => import('./pages/overview.js')},
  {path: '/quality', title: ['Data quality', '数据质量'], icon: 'quality', loadModule: () => import('./pages/quality.js')},
  {path: '/cases', title: ['Cases', '差异单'], icon: 'cases', loadModule: () => import('./pages/cases.js')},
  {path: '/cases/:id', title: ['Case', '差异单'], loadModule: () => import('./pages/case.js')},
  {path: '/unverifiable', title: ['Unverifiable', '无法核验'], icon: 'unknown',
    loadModule: () => import('./pages/unverifiable.js')},
  {path: '/trace', title: ['Trace', '追踪'], icon: 'trace', loadModule: () => import('./pages/trace.js')},

  {path: '/rules', title: ['Rules', '规则'], icon: 'rules', stylesheet: 'editor.css',
    loadModule: () => import('./pages/editor/list.js')},
  {path: '/rules/new', title: ['New rule', '新建规则'], stylesheet: 'editor.css',
    loadModule: () => import('./pages/editor/new.js')},
  {path: '/rules/edit', title: ['Rules', '规则'], stylesheet: 'editor.css',
    loadModule: () => import('./pages/editor/edit.js')},
  {path: '/rules/history', title: ['History', '历史版本'], stylesheet: 'editor.css',
    loadModule: () => import('./pages/editor/history.js')},

  {path: '/breakers', title: ['Breakers', '熔断器'], icon: 'breaker', loadModule: () => import('./pages/breakers.js')},
  {path: '/silences', title: ['Silences', '静默'], icon: 'silence', loadModule: () => import('./pages/silences.js')},
  {path: '/dead-letters', title: ['Dead letters', '死信'], icon: 'envelope',
    loadModule: () => import('./pages/dead-letters.js')},
  {path: '/stats', title: ['Statistics', '统计'], icon: 'stats', loadModule: () => import('./pages/stats.js')},

  {path: '/login', title: ['Log in', '登录'], hidesNavigation: true, loadModule: () => import('./pages/login.js')},
];
