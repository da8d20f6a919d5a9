# A duplicate payment is refunded exactly once. An unpaid order opens no case.
databases:
  shop: {url: "${SHOP_URL}"}

sources:
  orders: {table: shop.orders}
  pay:    {table: pay.payment}
  refund: {table: pay.refund}

rules:
  duplicate-payment:
    sides:
      orders: {key: row.order_no}
      pay:    {filter: row.status == 'PAID', key: row.order_no}
      refund: {filter: row.reason == 'DUP', key: row.order_no}
    check: sum(pay.fen) - sum(refund.fen) == sum(orders.fen)
    trigger: [pay, refund]
    grace: 30m
