# Many items are paid by many transfers, and an item can move to another batch.
databases:
  shop: {url: "${SHOP_URL}"}

sources:
  item: {table: payout.item}
  bank: {table: payout.transfer}

rules:
  batch-payout:
    sides:
      item: {filter: row.batch != null, key: row.batch}
      bank: {key: row.ref}
    check: sum(item.cents) == sum(bank.cents)
    grace: 24h
