# Edits take effect when the file is saved, except in the kafka and console sections.
kafka:
  brokers: [kafka:9092]

console:
  listen: 0.0.0.0:8080
  users:
    admin: {password: "${CONSOLE_PASSWORD}", role: admin}

gate:
  listen: 0.0.0.0:9092
  advertise: 127.0.0.1   # producers run on the host
  first_broker: 1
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
    grace: 5s
