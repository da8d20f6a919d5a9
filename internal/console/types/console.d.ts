// Global types that the JSDoc comments of several modules under ../web use.

/** The content of an element. Strings become text nodes; false, null and undefined are skipped. */
type Child = Node | string | number | false | null | undefined | Child[];

/** Attributes and event listeners for `h`. Attributes whose value is false, null or undefined are skipped. */
type Attributes = {[Name in keyof HTMLElementEventMap as `on${Name}`]?: (event: HTMLElementEventMap[Name]) => unknown} & {
  class?: string | false;
  style?: Record<string, string | number>;
  [name: string]: unknown;
};

/** The element type of a selector such as `a.button#next`. */
type ElementOf<Selector extends string> =
  Selector extends `${infer Prefix}.${string}` ? ElementOf<Prefix>
    : Selector extends `${infer Prefix}#${string}` ? ElementOf<Prefix>
      : Selector extends keyof HTMLElementTagNameMap ? HTMLElementTagNameMap[Selector] : never;

type IconName = keyof typeof import('../web/lib/icons.js').ICON_PATHS;

/** A CSS class that sets `--severity-color`. */
type Severity = 'success' | 'warning' | 'error' | 'info';

/** Values for the `{name}` segments of a path and for its query string. */
type UrlParameters = Record<string, string | number | boolean | null | undefined>;

/** Any error. A failed API request also has `status` (0 if there was no response) and `body`. */
type RequestError = Error & {status?: number, body?: Api.Problem};

/** The argument of a page module's default export. It is valid for one rendering of the page. */
interface PageContext {
  /** The values of the route's `:name` segments. */
  params: Record<string, string>;
  query: Record<string, string>;
  title: string;
  /** Aborted on the next navigation or reload. */
  signal: AbortSignal;
  /** Sends an API request that `signal` cancels. */
  fetchJson<Path extends keyof Api.GetResponses>(path: Path, parameters?: UrlParameters): Promise<Api.GetResponses[Path]>;
  /** Returns this page's URL with `changes` merged into its query. */
  buildUrl(changes: UrlParameters): string;
  /** Navigates to `buildUrl(changes)`. */
  updateQuery(changes: UrlParameters): void;
  /** Renders the page again, without reloading the document. */
  reload(): Promise<void>;
}

interface Route {
  /** `:name` matches one path segment. */
  path: string;
  title: [english: string, chinese: string];
  loadModule(): Promise<{default(context: PageContext): Promise<Child>}>;
  /** A route with an icon is listed in the navigation menu. */
  icon?: IconName;
  /** A file under styles/ that is loaded on demand. */
  stylesheet?: string;
  hidesNavigation?: boolean;
}

interface TableColumn<Row> {
  title: Child;
  render(row: Row): Child;
  /** Any of `number`, `key`, `muted`, `desktop-only` and `fit-content`. */
  class?: string;
}

/** A value, or a value with its label. */
type SelectOption = string | [value: string, label: string];

/** The definition of a form field. Further properties become attributes of its control. */
type Field = Attributes & {
  label: string;
  name?: string;
  value?: string;
  /** Makes the control a select element. */
  options?: SelectOption[];
  /** Makes the control a textarea element. */
  rows?: number;
};

interface ChartSeries {
  name: string;
  /** One value per time step; null if the step has no data. */
  values: (number | null)[];
  /** The exact values, formatted for the tooltip. */
  tooltips?: string[];
  color?: string;
}

interface Chart {
  title: string;
  /** One label per time step. */
  labels: string[];
  series: ChartSeries[];
}

/** A node of a draft's YAML document, as JSON. The server sends every scalar as a string. */
type Outline = string | boolean | null | undefined | Outline[] | {[key: string]: Outline};

/** Sets the node at `path` to `value`, or renames it. With neither `value` nor `rename`, it removes the node. */
type Edit = {path: string[], value?: Outline, rename?: string};

/** The kinds of configuration entry that the editor has a form for. */
type EntryKind = 'rule' | 'topic' | 'team';

/** The rule or gate topic that a trial runs. With neither, it runs the whole gate. */
type TrialTarget = {rule?: string, topic?: string};

type Draft = import('../web/pages/editor/draft.js').Draft;
type ControlFactory = import('../web/pages/editor/controls.js').ControlFactory;
