// The part of the HTTP API that the console reads. /api/v1/openapi.json is the full description.
// Amounts are decimal strings, and times are RFC 3339 strings.
declare namespace Api {
  /** A number that may have a fraction or more than 15 digits, which `parseJson` returns as a Decimal. */
  type JsonNumber = number | import('../web/lib/decimal.js').Decimal;
  type List<Item> = {items: Item[]};
  type Fields = Record<string, unknown>;

  /** The response bodies of GET requests, by path. */
  interface GetResponses {
    '/breakers': List<Breaker>;
    '/cases/page': CasePage;
    '/cases/revisions': List<CaseRevision>;
    '/cases/{id}': Case;
    '/cases/{id}/present': {partial: boolean, rows: CurrentRow[]};
    '/dead-letters': List<DeadLetter> & {total: number, revision: string};
    '/dead-letters/{id}': DeadLetter & {record?: unknown, redacted?: boolean};
    '/me': Principal;
    '/names': {rules: string[], teams: string[], topics: string[]};
    '/quality': Quality;
    '/silences': List<Silence>;
    '/silences/{id}': Silence & {held_back: Suppressed};
    '/sources/{name}/columns': List<Column>;
    '/stats': List<Statistics>;
    '/status': Status;
    '/topics': List<string>;
    '/topics/{name}/fields': List<Column>;
    '/trace': {key: string, events: TraceEvent[], notes: string[]};
    '/unverifiable': List<UnverifiableKey> & {total: number, causes: (UnverifiableGroup & {count: number})[]};
    '/versions': List<Version>;
    '/versions/{version}': Version & {written: string};
    '/versions/{version}/diff': {written_diff: string};
    '/versions/{version}/export': {text: string};
    '/violations': List<Violation>;
  }

  /** The response bodies of POST requests, by path. A body that the console ignores is `unknown`. */
  interface PostResponses {
    '/actions': List<Action>;
    '/breakers/{rule}/reset': unknown;
    '/dead-letters/discard': {discarded: number};
    '/dead-letters/redrive': {redriven: number};
    '/drafts/backtest': BacktestProgress;
    '/drafts/check': CheckedDraft;
    '/drafts/rebase': {base: number, text: string};
    '/drafts/trial': {rule?: RuleTrial, gate?: GateTrial, notes: string[] | null};
    '/login': Principal;
    '/logout': unknown;
    '/silences': unknown;
    '/silences/{id}/end': unknown;
    '/versions': PublishResult;
    '/versions/{version}/revert': PublishResult;
    '/versions/{version}/rollback': PublishResult;
  }

  type Problem = {error: string, changes?: CaseChange[], merge?: MergeConflicts};
  type Principal = {name: string, role: 'viewer' | 'member' | 'admin', teams: string[] | null, authenticated: boolean};

  // Cases.
  type Case = {
    id: string, rule: string, key: string, team: string, state: string, assignee?: string, cause?: string,
    /** The time of the last change, in Unix microseconds, or 0. */
    revision: JsonNumber,
    since: string, opened: string, closed?: string,
    difference: string, latest_difference?: string, final_difference?: string,
    failed: string[] | null, latest_failed?: string[], checks: FailedCheck[] | null, latest_checks?: FailedCheck[],
    sides: Sides | null, actions?: Action[], deliveries?: Delivery[],
    shadow?: boolean, initial?: boolean, unconfirmed?: boolean, reopen_count?: number, keyless_letters?: number,
  };
  type CasePage = List<Case> & {total: number, rules: RuleTotal[]};
  type CaseRevision = Pick<Case, 'id' | 'rule' | 'key' | 'state' | 'revision' | 'difference'>;
  type CaseChange = CaseRevision & {change: string};
  type RuleTotal = {rule: string, shadow?: boolean, count: number, at_stake: string};
  type FailedCheck =
    {name: string, expression: string, left?: unknown, right?: unknown, difference?: string, error?: string};
  type Sides = Record<string, {count: number, rows: Row[] | null}>;
  type Row = {id: string, time: string, position?: string, fields: Fields | null};
  type CurrentRow = Row & {side: string, withdrawn: boolean};
  type ActionKind = 'acknowledge' | 'assign' | 'comment' | 'accept';
  type Action = {kind: ActionKind, by: string, time: string, text?: string, difference?: string};
  type Delivery = {receiver: string, type: string, outcome: string, time: string, detail?: string, attempts?: number};
  type UnverifiableGroup = {rule: string, team: string, cause: string, shadow?: boolean};
  type UnverifiableKey = UnverifiableGroup & {key: string, since: string};
  type TraceEvent = {
    stage: string, kind: string, text: string, time: string, data?: unknown,
    case?: string, source?: string, position?: string, rule?: string, side?: string, row?: string,
  };

  // Breakers, silences and dead letters.
  type Breaker = {
    rule: string, team: string, state: string, cases: number, amount: string,
    trip?: string, time?: string, by?: string, reason?: string, cause?: string,
  };
  type Silence = {
    id: string, matchers: Record<string, string>, reason: string, by: string, created: string, until: string,
    ended_by?: string, unmatchable?: string,
  };
  type Suppressed = {
    case_count: number, open_case_count: number,
    cases: {id: string, key: string, rule: string, state: string, present_difference: string}[],
    notices: {type: string, subject: string, count: number}[],
  };
  type DeadLetter = {
    id: string, time: string, stage?: string, cause?: string, rule?: string, side?: string, team?: string,
    row?: string, position?: string, discard?: {by: string, reason: string, time: string},
  };

  // Status and statistics.
  type Status = {
    version: number, sources: SourceStatus[], rules: RuleStatus[], stages: StageStatus[],
    gate?: {per_second: JsonNumber, topics: string[] | null}, bottleneck?: string, pending?: string[],
  };
  /** `clock` is the watermark. */
  type WatermarkStatus = {name: string, clock?: string, stalled: boolean, notes?: string[]};
  type SourceStatus = WatermarkStatus & {kind: string};
  type RuleStatus =
    WatermarkStatus & {open_cases: number, shadow_cases: number, unverifiable_keys: number, at_stake: string};
  type StageStatus = {
    name: string, workers: number, partitions: number, paused?: boolean, lag: number, waiting: number,
    dead_letters: number, per_second: JsonNumber, behind_seconds: JsonNumber,
  };
  type StatisticsCounter = 'cases_open' | 'cases_opened' | 'cases_resolved' | 'cases_accepted' | 'gate_checked'
    | 'gate_failed' | 'keys_checked' | 'keys_matched' | 'keys_unverifiable';
  type Statistics = Record<StatisticsCounter, number> & {
    day?: string, rule?: string, team?: string, topic?: string, amount: string, at_stake: string,
    match_rate?: string, gate_pass_rate?: string, median_seconds_to_resolve?: number, shadow_cases_opened?: number,
  };

  // The gate.
  type Quality = {start: string, step_seconds: number, steps: number, series: QualitySeries[]};
  /** The totals of a topic and team, with `checked`, or the failures of one rule, with `rule`. */
  type QualitySeries = {topic: string, team: string, field?: string, rule?: string, checked?: number[], failed: number[]};
  type RecordPosition = {topic: string, partition: number, offset: number};
  type Violation = RecordPosition & {
    team: string, field: string, rule: string, message: string, sample: string, action: string, count: number,
    time: string, client_id: string,
  };
  type RuleFailure = {field: string, rule: string, message?: string};

  // The editor.
  type Version = {number: number, author: string, how: string, time: string};
  type PlanStep = {kind: string, name: string, does: string};
  type PublishResult = {version: number, unchanged?: boolean, written_diff: string, steps: PlanStep[]};
  type MergeConflicts = {latest: number, conflicts: {path: string[], ours: string, theirs: string}[]};
  type Resolution = {path: string[], keep: string};
  type Column = {name: string, type: string};
  type ColumnRead = {path: string[], line: number, name: string, sources?: string[], topic?: string};
  type Diagnostic = {path: string[], line: number, column: number, message: string};
  type CheckedDraft = {text: string, mistakes: Diagnostic[], lines: number[], outline: Outline, column_reads: ColumnRead[]};
  type TrialVerdict = 'case' | 'error' | 'pending' | 'ok';
  type TrialKey = {key: string, verdict: TrialVerdict, checks: FailedCheck[] | null, rows: Record<string, unknown[]>};
  type RuleTrial = {
    since?: string, sides: {name: string, read: number, passed: number}[], verdicts: Record<string, number>,
    keys: TrialKey[] | null, dead_letters: number, errors: {side: string, row: string, cause: string}[],
  };
  type GateFailure = RecordPosition & {team: string, broken: RuleFailure[]};
  type GateTrial = {
    teams: Record<string, {checked: number, failed: number}>,
    broken: {field: string, rule: string, records: number}[] | null,
    samples: (GateFailure & {sample: string})[] | null,
  };
  type BacktestResult = Record<
    'opens' | 'closes' | 'stay_open' | 'dead_letters' | 'dead_letters_before' | 'gate_records' | 'gate_failures', number>;
  type BacktestEffect = {
    effect: string, rule: string, key: string, failed: string[] | null, difference: string, latest_difference?: string,
  };
  /** `result` and `effects` are in the last response of a backtest. */
  type BacktestProgress = {
    read: number, total: number, notes: string[] | null, failures: GateFailure[] | null,
    result?: BacktestResult, effects: BacktestEffect[] | null,
  };
}
