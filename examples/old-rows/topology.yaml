# Rows do not expire, so a change to a row of any age is checked against its real counterpart.
databases:
  shop: {url: "${SHOP_URL}"}

sources:
  pay:    {table: pay.payment}
  ledger: {table: books.entry}

rules:
  booked:
    sides:
      pay:    {filter: row.status == 'PAID', key: row.order_no}
      ledger: {key: row.order_no}
    check: sum(pay.amount) == sum(ledger.amount)
