# Payments are sharded, and the shards' ids collide. With no check, each side must have a row and the
# sums of amount must be equal.
databases:
  shop: {url: "${SHOP_URL}"}

sources:
  pay:    {table: "pay_*.payment"}
  ledger: {table: books.entry}

rules:
  booked:
    sides:
      pay:    {key: row.no}
      ledger: {key: row.no}
    grace: 5m
