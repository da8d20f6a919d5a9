# The topology of expired_test.go.
kafka: {brokers: ["${BROKERS}"]}
receivers:
  oncall: {webhook: "${ONCALL_URL}", remind: 0s}
teams:
  payments: {receivers: [oncall]}
stages: {filter: {partitions: 1}, map: {partitions: 2}, match: {partitions: 2}, alert: {partitions: 1}}
databases:
  shop: {url: "${SHOP_URL}"}
sources:
  pay:     {topic: pay, id: row.id, stalled_after: 2000w}
  ledger:  {topic: ledger, id: row.id, stalled_after: 2000w}
  payment: {database: shop, table: shop.payment, stalled_after: 2000w}
  entry:   {database: shop, table: shop.entry, stalled_after: 2000w}
rules:
  booked:
    sides: {pay: {key: row.no}, ledger: {key: row.no}}
    check: sum(pay.amount) == sum(ledger.amount)
    team: payments
    grace: 1s
  tables:
    sides: {payment: {key: row.no}, entry: {key: row.no}}
    check: sum(payment.amount) == sum(entry.amount)
    team: payments
    grace: 1s
    retain: 2s
