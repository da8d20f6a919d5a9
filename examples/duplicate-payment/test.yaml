tests:
  paid twice, then refunded twice:
    timeline:
      - {at: 0s, insert: orders/1, row: {order_no: A, fen: 5000}}
      - {at: 1h, expect: {A: ok}}
      - {at: 1h, insert: pay/1, row: {order_no: A, status: PAID, fen: 5000}}
      - {at: 1h, repeat: pay/1}
      - {at: 2h, expect: {A: ok}}
      - {at: 2h, insert: pay/2, row: {order_no: A, status: PAID, fen: 5000}}
      - {at: 150m, expect: {A: {verdict: case, difference: 5000}}}
      - {at: 3h, insert: refund/1, row: {order_no: A, reason: DUP, fen: 5000}}
      - {at: 3h, expect: {A: ok}}
      - {at: 4h, insert: refund/2, row: {order_no: A, reason: DUP, fen: 5000}}
      - {at: 270m, expect: {A: {verdict: case, difference: -5000}}, opened: 2}
