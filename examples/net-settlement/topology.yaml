# Payments minus refunds equal the ledger. Payments are in fen, the ledger in yuan.
databases:
  shop: {url: "${SHOP_URL}"}

sources:
  pay:    {table: pay.payment}
  refund: {table: pay.refund}
  ledger: {table: books.entry}

rules:
  net-settlement:
    sides:
      pay:    {filter: row.status == 'PAID', key: row.order_no, map: {amount: row.fen / 100}}
      refund: {filter: row.status == 'DONE', key: row.order_no, map: {amount: row.fen / 100}}
      ledger: {key: row.order_no}
    check: sum(pay.amount) - sum(refund.amount) == sum(ledger.yuan)
    grace: 10m
