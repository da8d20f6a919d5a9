# Each ${NAME} comes from one of the Secrets kafka, databases, receivers and console. See docs/guides/deploy.md.
kafka:
  brokers: ["${KAFKA_BROKERS}"]

console:
  listen: 0.0.0.0:8080
  session_key: ${SESSION_KEY}   # so that a session is valid on both console replicas
  users:
    admin: {password: "${CONSOLE_PASSWORD}", role: admin}

receivers:
  oncall: {webhook: {url: "${HOOK_URL}"}}

gate:
  listen: 0.0.0.0:9092
  advertise: gate.example   # your DNS name for the load balancer in gate.yaml
  first_broker: 1           # your lowest broker id
  topics:
    orders:
      fields:
        order_no: {type: string}
        amount: {type: decimal, rule: row.amount > 0}

databases:
  shop: {url: "${SHOP_URL}"}

sources:
  pay:    {table: shop.payment}
  ledger: {table: shop.ledger_entry}

rules:
  booked:
    sides:
      pay:    {filter: row.status == 'PAID', key: row.order_no}
      ledger: {key: row.order_no}
    check: sum(pay.amount) == sum(ledger.amount)
    grace: 5m
