# A soft delete or an early hard delete opens a case. Archiving rows after 90 days does not.
databases:
  shop: {url: "${SHOP_URL}"}

sources:
  pay:
    table: pay.payment
    purge: &archived meta.time - timestamp(row.created) > duration('2160h')
  ledger:
    table: books.entry
    purge: *archived

rules:
  booked:
    sides:
      pay:    {filter: row.deleted == 0, key: row.no}
      ledger: {key: row.no}
    check: sum(pay.fen) == sum(ledger.fen)
    grace: 5m
    retain: 180d
