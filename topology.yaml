# The demo's topology. It has no kafka section, so it runs on the embedded broker.
# To use your own servers, add `kafka: {brokers: [...]}` and give the database a `url`.

receivers:
  oncall: {webhook: {url: "http://127.0.0.1:8099/hook"}}

teams:
  billing:  {receivers: [oncall], owns: [Service A]}
  payments: {receivers: [oncall]}

# Producers use this address in place of Kafka's. Every record still reaches its topic.
gate:
  listen: 127.0.0.1:9092
  topics:
    usage.records:
      owner: row.Name      # matched against each team's `owns`
      team: payments       # gets what no team owns
      fields:
        Name: {type: string}
        Timestamp: {type: int, optional: true, rule: row.Timestamp > 0}
        Cost: {type: decimal, optional: true, rule: row.Cost >= 0}

databases:
  shop: {binlog: examples/demo/binlog.*}

sources:
  pay:    {database: shop, table: "pay_*.payment"}
  refund: {database: shop, table: pay_0.refund}
  ledger: {database: shop, table: books.entry}

rules:
  # Payments minus refunds equal the ledger. Payments are in fen, the ledger in yuan.
  net-settlement:
    team: payments
    sides:
      pay:    {filter: row.status == 'PAID', key: row.order_no, map: {amount: row.fen / 100}}
      refund: {filter: row.status == 'DONE', key: row.order_no, map: {amount: row.fen / 100}}
      ledger: {key: row.order_no}
    check: sum(pay.amount) - sum(refund.amount) == sum(ledger.yuan)
    grace: 5s
