# Someone edits the ledger manually, weeks after the payment.
databases:
  shop: {url: "${SHOP_URL}"}

sources:
  pay:    {table: pay.payment}
  ledger: {table: books.entry}

rules:
  booked:
    sides:
      pay:    {key: row.order_no}
      ledger: {key: row.order_no}
    check: sum(pay.fen) == sum(ledger.fen)
    grace: 5m

  # This case stays open until a user accepts it.
  never-edited:
    sides:
      edits: {source: ledger, per: change, filter: meta.op == 'update' && old.fen != row.fen, key: row.id}
    check: count(edits) == 0
    grace: 0s
