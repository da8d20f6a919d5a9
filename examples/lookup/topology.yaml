# One key is in another table, and the other inside a JSON column.
databases:
  shop: {url: "${SHOP_URL}", replica: "${SHOP_REPLICA_URL}"}

lookups:
  payment: {sql: "SELECT order_no FROM pay.payment WHERE id = ?"}

sources:
  refund: {table: pay.refund}
  ledger: {table: books.entry}

rules:
  refund-booked:
    sides:
      refund: {key: lookup.payment(row.pay_id).order_no}
      ledger: {filter: row.kind == 'REFUND', key: json(row.ext).order}
    check: sum(refund.fen) == sum(ledger.fen)
    grace: 1m
