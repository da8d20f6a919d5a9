# Paid orders are booked, and appear in the provider's daily settlement file.
databases:
  shop: {url: "${SHOP_URL}"}

sources:
  orders: {table: shop.orders}
  ledger: {table: books.entry}
  psp:    {file: csv, columns: {gross: decimal}}

rules:
  settled:
    sides:
      orders: {filter: row.status == 'PAID', key: row.no}
      ledger: {key: row.order_no}
      psp:    {filter: row.kind == 'charge', key: row.ref}
    check:
      booked:  sum(orders.amount) == sum(ledger.amount)
      settled: sum(orders.amount) == sum(psp.gross)
    grace: 48h
