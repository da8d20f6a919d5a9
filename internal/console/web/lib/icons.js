import {createSvgElement} from './dom.js';

/** SVG path data for a 24 by 24 viewBox. */
export const ICON_PATHS = {
  overview: 'M3 9h5v6H3zM16 3h5v6h-5zM16 15h5v6h-5zM8 12h4m4-6h-4v12h4',
  quality: 'M12 3l8 3v6c0 4.5-3.2 7.8-8 9-4.8-1.2-8-4.5-8-9V6zM8.5 12l2.5 2.5 4.5-5',
  cases: 'M3 13l3-8h12l3 8v6H3zM3 13h5l1.5 3h5l1.5-3h5',
  trace: 'M6 3v4m0 4v2m0 4v4M4 9a2 2 0 104 0 2 2 0 10-4 0M4 15a2 2 0 104 0 2 2 0 10-4 0M12 9h9M12 15h6',
  rules: 'M8 7l-5 5 5 5M16 7l5 5-5 5M13.5 5l-3 14',
  silence: 'M6 17v-6a6 6 0 0112 0v6M4 17h16M10 21h4M3 3l18 18',
  breaker: 'M13 3L5 14h6l-1 7 9-11h-7z',
  envelope: 'M3 5h18v14H3zM3 7l9 6 9-6',
  stats: 'M4 3v17h17M9 16v-5M14 16V6M19 16v-7',
  history: 'M3 12a9 9 0 1018 0 9 9 0 10-18 0M12 7v5l3 2',
  unknown: 'M3 12a9 9 0 1018 0 9 9 0 10-18 0M9.5 9.5a2.5 2.5 0 115 0c0 1.8-2.5 2-2.5 4M12 16.8v.1',
  user: 'M8 8a4 4 0 108 0 4 4 0 10-8 0M4 21c0-4 3.5-6 8-6s8 2 8 6',
  search: 'M4 11a7 7 0 1014 0 7 7 0 10-14 0M16 16l5 5',
  theme: 'M20 14.5A8.5 8.5 0 019.5 4 8.5 8.5 0 1020 14.5z',
  menu: 'M4 6h16M4 12h16M4 18h16',
  check: 'M5 12.5l4.5 4.5L19 7.5',
  warning: 'M12 4l9.5 16h-19zM12 10v4.5M12 17.2v.1',
  download: 'M12 4v11M7.5 11l4.5 4.5 4.5-4.5M5 20h14',
  plus: 'M12 5v14M5 12h14',
  retry: 'M20 12a8 8 0 11-2.5-5.8M20 3v5h-5',
};

/** @param {IconName} name */
export const renderIcon = name =>
  createSvgElement('svg.icon', {viewBox: '0 0 24 24', 'aria-hidden': true},
    createSvgElement('path', {d: ICON_PATHS[name]}));
