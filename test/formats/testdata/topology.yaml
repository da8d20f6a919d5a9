# The topology that write_test.go runs. No result may depend on the current date: samples are read for years.
kafka: {brokers: ["${BROKERS}"]}
receivers:
  oncall: {webhook: "${ONCALL_URL}", remind: 0s}
  broken: {webhook: "${BROKEN_URL}", remind: 0s}
teams:
  payments: {receivers: [oncall]}
  billing: {receivers: [broken]}
gate:
  listen: 127.0.0.1:9092
  topics:
    usage: {team: billing, mode: quarantine, fields: {cost: {type: decimal, rule: row.cost >= 0}}}
databases:
  shop: {url: "${SHOP_URL}"}
  archive: {binlog: binlog.*}
lookups:
  order: {database: shop, sql: "SELECT no FROM numbers WHERE id = ?"}
sources:
  pay:     {topic: pay, id: row.id, stalled_after: 2000w}
  ledger:  {topic: ledger, id: row.id, stalled_after: 2000w}
  refund:  {topic: refund, stalled_after: 2000w}
  visit:   {topic: visit, stalled_after: 2000w}
  psp:     {file: csv, columns: {amount: decimal}, stalled_after: 2000w}
  stock:   {database: shop, table: writing.stock, stalled_after: 2000w}
  entries: {database: archive, table: books.entry, stalled_after: 2000w}
x-rule: &rule {team: payments, grace: 1s, retain: 2000w}
rules:
  booked:
    <<: *rule
    sides: {pay: {key: row.no}, ledger: {key: row.no}}
    trigger: [pay]
    breaker: {cases: 1}
  settled:
    <<: *rule
    sides: {psp: {key: row.no}, pay: {key: row.no}}
    trigger: [psp]
    grace: 2d
  refunded:
    <<: *rule
    sides: {refund: {key: lookup.order(row.order).no}}
    check: sum(refund.amount) < 100
  stocked:
    <<: *rule
    sides: {stock: {key: row.sku}}
    check: min(stock.units) >= 0
  modest:
    <<: *rule
    sides: {entries: {key: row.order_no}}
    check: sum(entries.yuan) < 499
  visited: # Its key expires before the sample is written.
    <<: *rule
    sides: {visit: {key: row.no}}
    check: count(visit) < 9
    retain: 2s
stages:
  filter: {partitions: 1}
  map: {partitions: 1, retries: [100ms, 24h]}
  match: {partitions: 2}
  alert: {partitions: 1, retries: [100ms]}
