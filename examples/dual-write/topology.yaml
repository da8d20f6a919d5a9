# During a migration, a tenth of the merchants are written to both systems.
databases:
  legacy: {url: "${LEGACY_URL}"}
  modern: {url: "${MODERN_URL}"}

sources:
  legacy: {database: legacy, table: legacy.trade}
  modern: {database: modern, table: modern.payment}

rules:
  dual-write:
    sides:
      legacy: {filter: row.merchant % 100 < 10, key: row.no, map: {state: "{1: 'NEW', 2: 'PAID'}[row.st]"}}
      modern: {key: row.no}
    check:
      once:   count(legacy) == 1 && count(modern) == 1
      state:  set(legacy.state) == set(modern.state)
      amount: sum(legacy.fen) == sum(modern.fen)
    grace: 1m
