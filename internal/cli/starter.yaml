# Validate this file with `tallygate validate`, and against your servers with `tallygate validate --live`.
# ${NAME} is read from the environment, so the file contains no secrets.

# Without this section Tallygate uses its embedded broker, which is for evaluation and development.
#kafka:
#  brokers: [kafka-1:9092]

databases:
  shop:
    url: ${SHOP_URL}                   # mysql://user:password@host:3306

sources:
  pay:    {table: shop.payment}        # schema.table; "pay_*.payment_*" matches sharded tables
  ledger: {table: shop.ledger_entry}

rules:
  # Each paid order is in the ledger, with the same amount.
  booked:
    sides:
      pay:
        filter: row.status == 'PAID'
        key: row.order_no              # rows with the same key are checked together
      ledger:
        key: row.order_no
    check: sum(pay.amount) == sum(ledger.amount)
    grace: 1m                          # a key that fails for this duration opens a case

# The console at http://127.0.0.1:8080 lists the cases. To be notified of them, add a receiver.
#receivers:
#  oncall: {webhook: {url: "${HOOK_URL}"}}

# The gate checks records as they are produced. Producers use it as their bootstrap server.
#gate:
#  listen: 127.0.0.1:19092
#  topics:
#    orders:
#      fields:
#        order_no: {type: string}
#        amount: {type: decimal, rule: row.amount > 0}
