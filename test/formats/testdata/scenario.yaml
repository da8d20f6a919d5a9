# The topology that each scenario of scenario_test.go starts from.
kafka: {brokers: ["${BROKERS}"]}
receivers:
  oncall: {webhook: "${ONCALL_URL}", remind: 0s}
teams:
  payments: {receivers: [oncall]}
stages: {filter: {partitions: 1}, map: {partitions: 2}, match: {partitions: 2}, alert: {partitions: 1}}
sources:
  pay:    {topic: pay, id: row.id, stalled_after: 2000w}
  ledger: {topic: ledger, id: row.id, stalled_after: 2000w}
rules:
  booked:
    sides: {pay: {key: row.no}, ledger: {key: row.no}}
    check: sum(pay.amount) == sum(ledger.amount)
    team: payments
    grace: 1s
    retain: 2000w
