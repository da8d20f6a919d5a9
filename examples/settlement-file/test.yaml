tests:
  verdicts wait for the files:
    timeline:
      - {at: 1h, insert: orders/1, row: {no: A, status: PAID, amount: 25.00}}
      - {insert: orders/2, row: {no: B, status: PAID, amount: 40.00}}
      - {insert: orders/3, row: {no: C, status: PAID, amount: 4.50}}
      - {insert: ledger/1, row: {order_no: A, amount: 25.00}}
      - {insert: ledger/2, row: {order_no: B, amount: 40.00}}
      - {insert: ledger/3, row: {order_no: C, amount: 4.50}}
      - at: 1d
        import: psp/day1
        through: 1d
        rows:
          - {kind: charge, ref: A, gross: 25.00}
          - {kind: charge, ref: C, gross: 4.50}
          - {kind: charge, ref: C, gross: 4.50}
          - {kind: charge, ref: Z, gross: 9.00}
      - {at: 1d, expect: {A: ok}}
      - {at: 2d, repeat: psp/day1}
      - {at: 4d, expect: {B: pending}, opened: 0}
      - {at: 4d, import: psp/day4, through: 4d}
      - expect:
          A: ok
          B: {verdict: case, failed: [settled], difference: 40.00}
          C: {verdict: case, difference: -4.50}
          Z: {verdict: case, difference: -9.00}
